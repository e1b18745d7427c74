"""Internal to ModelOpt. Importing from it says what to use."""

from autocast.errors import not_mirrored

__getattr__ = not_mirrored(
    "ReferenceRunner|TensorStats", "Use autocast.calibrate for the ranges, or autocast.compare for the outputs."
)
