"""Internal to ModelOpt. Importing from it says what to use."""

from autocast.errors import not_mirrored

__getattr__ = not_mirrored("PrecisionConverter", "Use convert_to_f16, whose nodes_to_exclude chooses the FP32 nodes.")
