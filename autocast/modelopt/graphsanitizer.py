"""Internal to ModelOpt. Importing from it says what to use."""

from autocast.errors import not_mirrored

__getattr__ = not_mirrored(
    "GraphSanitizer", "convert_to_f16 and convert_to_mixed_precision prepare the graph themselves."
)
