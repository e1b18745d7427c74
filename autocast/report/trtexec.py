"""The command that builds a TensorRT engine from a result."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Sequence

from autocast.ir.constraints import signature_of
from autocast.ir.graph import Graph
from autocast.runtime.tensorrt import Profile
from autocast.targets.target import runtime_named


def command(model: str, profile: Profile, plugins: Sequence[str], *, no_tf32: bool) -> str:
    words = ["trtexec", f"--onnx={model}", f"--saveEngine={model.removesuffix('.onnx')}.engine", "--stronglyTyped"]
    if no_tf32:
        words.append("--noTF32")
    if profile:
        for bound in ("min", "opt", "max"):
            shapes = [f"{_quoted(name)}:{_dimensions(getattr(shapes, bound))}" for name, shapes in profile.items()]
            words.append(f"--{bound}Shapes={','.join(shapes)}")
    words += [f"--staticPlugins={path}" for path in plugins]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def missing_operators(graph: Graph) -> list[str]:
    """The model's operators that TensorRT lacks. One that nothing here knows may be a plugin."""
    tensorrt = runtime_named("tensorrt")
    missing = set()
    for node in graph.nodes:
        schema = None if node.is_boundary else signature_of(graph, node)
        if schema is not None and not (schema.standard and node.op in tensorrt.kernels):
            missing.add(node.op)
    return sorted(missing)


def _dimensions(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _quoted(name: str) -> str:
    """trtexec takes a name with a colon only in single quotes."""
    return f"'{name}'" if ":" in name else name
