"""Renews the tables of kernels in autocast/targets.

    python benchmarks/renew_targets.py cuda
    python benchmarks/renew_targets.py cpu
    python benchmarks/renew_targets.py tensorrt path/to/onnx-tensorrt/docs/operators.md

The first two list ONNX Runtime's kernels. With the GPU wheel, that crashes unless NVIDIA's libraries load,
so run them on a GPU machine. Only "version" and "kernels" are replaced: check the other keys against the diff.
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

Kernels = dict[str, dict[str, str]]

FOLDER = Path(__file__).parents[1] / "autocast" / "targets"
_FIRST_OPSET = 13  # a kernel at this opset is taken to exist before it
_TYPES = {"fp32": "tensor(float)", "fp16": "tensor(float16)", "bf16": "tensor(bfloat16)"}


def spans(opsets: Iterable[int], newest: int) -> str:
    """Such as "1-21,23-"."""
    runs = ([opset for _, opset in run] for _, run in itertools.groupby(enumerate(opsets), lambda p: p[1] - p[0]))
    return ",".join(f"{1 if run[0] == _FIRST_OPSET else run[0]}-{'' if run[-1] == newest else run[-1]}" for run in runs)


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


def from_onnxruntime(provider: str, types: Sequence[str]) -> tuple[str, Kernels]:
    import onnxruntime

    onnxruntime.preload_dlls()
    listed = onnxruntime.capi._pybind_state.get_all_opkernel_def()
    listed = sorted((k for k in listed if k.provider == provider and not k.domain), key=lambda k: k.op_name)
    if not listed:
        raise SystemExit(f"This ONNX Runtime has no kernels for {provider}.")
    newest, kernels = max(kernel.version_range[0] for kernel in listed), {}
    for op, group in itertools.groupby(listed, lambda kernel: kernel.op_name):
        registered, opsets = list(group), range(_FIRST_OPSET, newest + 1)
        found = {t: spans((n for n in opsets if _has_kernel(op, n, _TYPES[t], registered)), newest) for t in types}
        kernels[op] = {name: span for name, span in found.items() if span}
    return onnxruntime.__version__, kernels


def from_tensorrt_page(text: str) -> tuple[str, Kernels]:
    version = re.search(r"TensorRT (\d+(?:\.\d+)+)", text)
    rows = re.findall(r"^\|\s*(\w+)\s*\|\s*Y[^|]*\|([^|\n]*)", text, re.MULTILINE)
    if version is None or not rows:
        raise SystemExit("This is not onnx-tensorrt's docs/operators.md.")
    return version[1], {op: {name: "1-" for name in _TYPES if name.upper() in listed} for op, listed in rows}


def renew(path: Path, version: str, kernels: Kernels) -> None:
    def layout(value: Any) -> str:
        if not isinstance(value, dict):
            return json.dumps(value)
        return "{\n" + ",\n".join(f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()) + "\n  }"

    table = json.loads(path.read_text()) | {"version": version, "kernels": {k: v for k, v in kernels.items() if v}}
    path.write_text("{\n" + ",\n".join(f"  {json.dumps(k)}: {layout(v)}" for k, v in table.items()) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=("cpu", "cuda", "tensorrt"))
    parser.add_argument("page", nargs="?", type=Path)
    arguments = parser.parse_args()
    if arguments.target == "cpu":
        found = from_onnxruntime("CPUExecutionProvider", ["fp32"])
    elif arguments.target == "cuda":
        found = from_onnxruntime("CUDAExecutionProvider", list(_TYPES))
    elif arguments.page is None:
        parser.error("tensorrt needs the path of operators.md")
    else:
        found = from_tensorrt_page(arguments.page.read_text(encoding="utf-8"))
    renew(FOLDER / f"{arguments.target}.json", *found)


if __name__ == "__main__":
    main()
