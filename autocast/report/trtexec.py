"""The command that builds a TensorRT engine from a result."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence

from autocast.runtime.tensorrt import ShapeRange


def command(model: str, profile: Mapping[str, ShapeRange], plugins: Sequence[str]) -> str:
    words = ["trtexec", f"--onnx={model}", f"--saveEngine={model.removesuffix('.onnx')}.engine", "--stronglyTyped"]
    for place, flag in enumerate(("--minShapes", "--optShapes", "--maxShapes")) if profile else ():
        shapes = (f"{_name(name)}:{'x'.join(map(str, sizes[place]))}" for name, sizes in profile.items())
        words.append(f"{flag}={','.join(shapes)}")
    words += [f"--staticPlugins={path}" for path in plugins]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _name(name: str) -> str:
    """trtexec takes a name with a colon only in single quotes."""
    return f"'{name}'" if ":" in name else name
