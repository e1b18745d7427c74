"""Converts FP32 ONNX models to mixed FP16 or BF16, and proves that they are still accurate."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from autocast.errors import (
    AutocastError,
    CalibrationDataError,
    ModelError,
    ProviderError,
    SpeedupError,
    ToleranceError,
    UsageError,
)
from autocast.log import configure_logging

if _TYPE_CHECKING:
    from autocast.api import calibrate, compare, convert, emulate
    from autocast.apps.record import record
    from autocast.calibration.statistics import Statistics
    from autocast.modelopt.convert import convert_to_f16, convert_to_mixed_precision
    from autocast.modelopt.nodeclassifier import NodeRuleBase
    from autocast.plan import Plan
    from autocast.report import Report
    from autocast.result import Result

__version__ = "0.4.0"

__all__ = [
    "AutocastError",
    "CalibrationDataError",
    "ModelError",
    "NodeRuleBase",
    "Plan",
    "ProviderError",
    "Report",
    "Result",
    "SpeedupError",
    "Statistics",
    "ToleranceError",
    "UsageError",
    "__version__",
    "calibrate",
    "compare",
    "configure_logging",
    "convert",
    "convert_to_f16",
    "convert_to_mixed_precision",
    "emulate",
    "record",
]

# Imported on first use, so that `--help` does not wait for ONNX.
_MODULES = {
    **dict.fromkeys(("calibrate", "compare", "convert", "emulate"), "api"),
    "record": "apps.record",
    **dict.fromkeys(("convert_to_f16", "convert_to_mixed_precision"), "modelopt.convert"),
    "NodeRuleBase": "modelopt.nodeclassifier",
    "Plan": "plan",
    "Report": "report",
    "Result": "result",
    "Statistics": "calibration.statistics",
}


def __getattr__(name: str) -> object:
    if name == "modelopt":
        return _import_module("autocast.modelopt")
    if name not in _MODULES:
        raise AttributeError(f"module 'autocast' has no attribute '{name}'")
    return getattr(_import_module(f"autocast.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
