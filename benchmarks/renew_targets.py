"""Renews the tables of kernels in autocast/targets.

    python -m benchmarks.renew_targets cuda
    python -m benchmarks.renew_targets cpu
    python -m benchmarks.renew_targets tensorrt path/to/onnx-tensorrt/docs/operators.md
    python -m benchmarks.renew_targets tensorrt-builder
    python -m benchmarks.renew_targets webgpu

The first two list ONNX Runtime's kernels. With the GPU wheel, that crashes unless NVIDIA's libraries load,
so run them on a GPU machine, or with the stand-ins of ``benchmarks.stand_ins`` in LD_LIBRARY_PATH.
The last two try ONNX's own operator tests on the real thing, and need no GPU.
Only what is measured is replaced: check the other keys against the diff.
"""

from __future__ import annotations

import argparse
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx.defs

from autocast.runtime.providers import signature
from benchmarks import probe_kernels

Kernels = dict[str, dict[str, str]]

FOLDER = Path(__file__).parents[1] / "autocast" / "targets"
_FIRST_OPSET = 13  # a kernel at this opset is taken to exist before it
_TYPES = {"fp32": "tensor(float)", "fp16": "tensor(float16)", "bf16": "tensor(bfloat16)"}


def spans(opsets: Iterable[int], newest: int, first: int = _FIRST_OPSET) -> str:
    """Such as "1-21,23-"."""
    runs = ([opset for _, opset in run] for _, run in itertools.groupby(enumerate(opsets), lambda p: p[1] - p[0]))
    return ",".join(f"{1 if run[0] == first else run[0]}-{'' if run[-1] == newest else run[-1]}" for run in runs)


def _has_kernel(op: str, opset: int, type_: str, registered: Sequence[Any]) -> bool:
    if not onnx.defs.has(op, opset):
        return False
    schema = onnx.defs.get_schema(op, opset)
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    operands = (operand.type_str for operand in (*schema.inputs, *schema.outputs))
    main = next((name for name in operands if _TYPES["fp32"] in allowed.get(name, [name])), "")
    return type_ in allowed.get(main, [main]) and any(
        _covers(kernel, schema.since_version) and type_ in kernel.type_constraints.get(main, [type_])
        for kernel in registered
    )


def _covers(kernel: Any, version: int) -> bool:
    """A kernel without a last version serves only the operator's version at which it starts."""
    first, last = kernel.version_range
    return first == version or first < version <= last < 2**31 - 1


def from_onnxruntime(provider: str, types: Sequence[str], first: int = _FIRST_OPSET) -> tuple[str, Kernels]:
    import onnxruntime

    onnxruntime.preload_dlls()
    listed = onnxruntime.capi._pybind_state.get_all_opkernel_def()
    listed = sorted((k for k in listed if k.provider == provider and not k.domain), key=lambda k: k.op_name)
    if not listed:
        raise SystemExit(f"This ONNX Runtime has no kernels for {provider}.")
    newest, kernels = max(kernel.version_range[0] for kernel in listed), {}
    for op, group in itertools.groupby(listed, lambda kernel: kernel.op_name):
        registered, opsets = list(group), range(first, newest + 1)
        found = {
            t: spans((n for n in opsets if _has_kernel(op, n, _TYPES[t], registered)), newest, first) for t in types
        }
        kernels[op] = {name: span for name, span in found.items() if span}
    return onnxruntime.__version__, kernels


def contrib_kernels(provider: str) -> Kernels:
    """A row for each of ONNX Runtime's own operators that the provider has a float kernel for.

    Some of these lie in ONNX's domain, such as LayerNormalization before opset 17. A row gives the types of the first
    output or, if that is never a float, those of the first input that can be one.
    """
    import onnxruntime

    taken: dict[str, set[str]] = {}
    for kernel in onnxruntime.capi._pybind_state.get_all_opkernel_def():
        if kernel.provider != provider or kernel.domain not in ("", "com.microsoft"):
            continue
        schema = signature(kernel.domain, kernel.op_name, kernel.version_range[0])
        if schema is None or schema.standard or kernel.op_name.startswith("Memcpy"):
            continue
        variables = (schema.output(0), *schema.inputs)
        main = next((name for name in variables if not schema.types(name).isdisjoint(_TYPES.values())), "")
        types = kernel.type_constraints.get(main, schema.types(main))
        taken.setdefault(f"com.microsoft.{kernel.op_name}", set()).update(types)
    rows = {op: {name: "1-" for name in _TYPES if _TYPES[name] in taken[op]} for op in sorted(taken)}
    return {op: types for op, types in rows.items() if types}


def cuda_table() -> dict[str, Any]:
    """The keys of cuda.json that the provider's registry decides."""
    version, kernels = from_onnxruntime("CUDAExecutionProvider", list(_TYPES), first=7)
    added = json.loads((FOLDER / "cuda.json").read_text())["added"]
    standard = {op: types for op, types in added.items() if "." not in op}
    return {"version": version, "kernels": kernels, "added": standard | contrib_kernels("CUDAExecutionProvider")}


def from_tensorrt_page(text: str) -> tuple[str, Kernels]:
    version = re.search(r"TensorRT (\d+(?:\.\d+)+)", text)
    rows = re.findall(r"^\|\s*(\w+)\s*\|\s*Y[^|]*\|([^|\n]*)", text, re.MULTILINE)
    if version is None or not rows:
        raise SystemExit("This is not onnx-tensorrt's docs/operators.md.")
    return version[1], {op: {name: "1-" for name in _TYPES if name.upper() in listed} for op, listed in rows}


def renew(path: Path, **keys: Any) -> None:
    """Replace these keys of a target's file, which has a line for each operator."""

    def layout(value: Any) -> str:
        if not isinstance(value, dict) or not value:
            return json.dumps(value)
        return "{\n" + ",\n".join(f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()) + "\n  }"

    table = json.loads(path.read_text()) | keys
    table["kernels"] = {op: types for op, types in table["kernels"].items() if types}
    path.write_text("{\n" + ",\n".join(f"  {json.dumps(k)}: {layout(v)}" for k, v in table.items()) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=("cpu", "cuda", "tensorrt", "tensorrt-builder", "webgpu"))
    parser.add_argument("page", nargs="?", type=Path)
    arguments = parser.parse_args()
    if arguments.target == "tensorrt-builder":
        version, refused = probe_kernels.refused_by_tensorrt()
        renew(FOLDER / "tensorrt.json", builder_version=version, refused=refused)
        return
    if arguments.target == "cuda":
        renew(FOLDER / "cuda.json", **cuda_table())
        return
    if arguments.target == "cpu":
        version, kernels = from_onnxruntime("CPUExecutionProvider", ["fp32"])
    elif arguments.target == "webgpu":
        version, opsets = probe_kernels.webgpu_opsets(_FIRST_OPSET)
        newest = onnx.defs.onnx_opset_version()
        kernels = {op: {t: spans(found, newest) for t, found in types.items() if found} for op, types in opsets.items()}
    elif arguments.page is None:
        parser.error("tensorrt needs the path of operators.md")
    else:
        version, kernels = from_tensorrt_page(arguments.page.read_text(encoding="utf-8"))
    renew(FOLDER / f"{arguments.target}.json", version=version, kernels=kernels)


if __name__ == "__main__":
    main()
