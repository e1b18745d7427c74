"""Converts between FP32 and FP16 with ONNX Runtime, which uses the processor's instructions for it.

NumPy gives the same bits, but on most processors takes over five times as long.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from numpy.typing import NDArray

from autocast.runtime.library import one_node_model, onnxruntime


@cache
def _session(source: int, target: int) -> Any:
    settings = onnxruntime().SessionOptions()
    settings.intra_op_num_threads = 1
    model = one_node_model("Cast", source, target, to=target)
    return onnxruntime().InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def cast(values: NDArray[Any], source: int, target: int) -> NDArray[Any]:
    """The flat array ``values``, cast from the ONNX element type ``source`` to ``target``."""
    result: NDArray[Any] = _session(source, target).run(None, {"x": values})[0]
    return result
