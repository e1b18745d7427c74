"""The libraries that fuse attention, skip norms and the like into ONNX Runtime's own operators."""

from __future__ import annotations

import io
import logging
import warnings
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import cast

from onnx import ModelProto

from autocast.base.errors import ModelError, UsageError, brief
from autocast.runtime.library import onnxruntime


def require_fusers() -> None:
    if find_spec("onnxscript") is None or find_spec("sympy") is None:
        raise UsageError("--fuse needs onnxscript and SymPy. Install onnx-autocast with its extra 'fuse'.")


def _by_onnxscript(model: ModelProto) -> ModelProto:
    import onnx_ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    fused, _ = optimize_for_ort(onnx_ir.from_proto(model))
    return cast(ModelProto, onnx_ir.to_proto(fused))


def _by_onnx_runtime(model: ModelProto) -> ModelProto:
    onnxruntime()
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    fused = optimize_by_fusion(model, "bert")  # its most general set of patterns
    fused.topological_sort(is_deterministic=True)
    return cast(ModelProto, fused.model)


def run_fuser(name: str, model: ModelProto) -> ModelProto:
    """The model after that fuser, which may change it. A failure is a ``ModelError``."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)  # they log each pattern that does not match
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            return _by_onnxscript(model) if name == "onnxscript" else _by_onnx_runtime(model)
    except Exception as error:
        raise ModelError(f"it stops with {type(error).__name__}: {brief(error)}") from error
    finally:
        logging.disable(disabled)
