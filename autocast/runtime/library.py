"""Imports ONNX Runtime, without telemetry, and explains a broken installation."""

from __future__ import annotations

import os
from functools import cache
from importlib import metadata
from typing import Any

from onnx import helper

from autocast.base.errors import ProviderError, brief
from autocast.base.signals import deferring_interrupts

_CPU_AND_GPU_WHEELS = ("onnxruntime", "onnxruntime-gpu")
WHEELS = (*_CPU_AND_GPU_WHEELS, "onnxruntime-directml")
FATAL_ONLY = 4  # ONNX Runtime's highest log severity


@cache
def onnxruntime() -> Any:
    """The ``onnxruntime`` module, imported on first use."""
    # Official builds send telemetry unless this is set before they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        with deferring_interrupts():
            import onnxruntime as module

        module.InferenceSession  # noqa: B018  (removing one of two wheels leaves an empty package)
    except (ImportError, AttributeError) as error:
        advice = _reinstall_advice(_CPU_AND_GPU_WHEELS)
        raise ProviderError(f"ONNX Runtime does not import: {brief(error)}. {advice}") from error
    return module


def one_node_model(op: str, source: int, target: int, **attributes: Any) -> bytes:
    """A serialised model from a vector x to a vector y, of these element types."""
    x = helper.make_tensor_value_info("x", source, [None])
    y = helper.make_tensor_value_info("y", target, [None])
    node = helper.make_node(op, ["x"], ["y"], **attributes)
    graph = helper.make_graph([node], op, [x], [y])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    return model.SerializeToString()


def _reinstall_advice(wheels: tuple[str, ...]) -> str:
    return (
        f"Run 'pip uninstall -y {' '.join(wheels)}', then install one of them: "
        "onnxruntime-gpu for NVIDIA GPUs (it runs on the CPU too), else onnxruntime."
    )


def wheel_clash() -> str | None:
    """An explanation, if several ONNX Runtime wheels are installed."""
    installed = tuple(wheel for wheel in WHEELS if any(metadata.distributions(name=wheel)))
    if len(installed) < 2:
        return None
    return f"{' and '.join(installed)} are both installed, and overwrite each other. {_reinstall_advice(installed)}"
