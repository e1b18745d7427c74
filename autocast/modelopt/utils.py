"""Internal to ModelOpt. Importing from it says what to use."""

from autocast.errors import not_mirrored

__getattr__ = not_mirrored(
    "(get|setup|walk|clear)_[a-z_]+", "Use convert_to_f16 or convert_to_mixed_precision, or the onnx package itself."
)
