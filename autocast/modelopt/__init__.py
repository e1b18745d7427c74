"""The import paths of NVIDIA ModelOpt AutoCast: replace ``modelopt.onnx.autocast`` with ``autocast.modelopt``."""

from autocast.modelopt.convert import convert_to_f16, convert_to_mixed_precision
from autocast.modelopt.logging_config import configure_logging

__all__ = ["configure_logging", "convert_to_f16", "convert_to_mixed_precision"]
