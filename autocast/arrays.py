"""Names for the types of shapes, and of what goes into and comes out of a model."""

from dataclasses import dataclass
from typing import Any

# Names for the types of shapes, and of what goes into and comes out of a model.

Shape = tuple[int, ...]
Feed = dict[str, Any]  # arrays, and lists of arrays for sequences
Outputs = dict[str, Any]


# The two 16-bit formats.

# ONNX's element type numbers, spelled out so that reading options does not import onnx.
FLOAT, FLOAT16, DOUBLE, BFLOAT16 = 1, 10, 11, 16
LOW_TYPES = (FLOAT16, BFLOAT16)
FLOAT_TYPES = (FLOAT, DOUBLE, *LOW_TYPES)


@dataclass(frozen=True)
class Format:
    name: str
    onnx_type: int
    schema_type: str
    largest: float
    smallest_normal: float
    default_tolerance: float
    significant_bits: int

    @property
    def label(self) -> str:
        return self.name.upper()

    @property
    def exact_integers(self) -> int:
        """Up to this, the format holds every whole number."""
        return 1 << self.significant_bits

    @property
    def mask_limit(self) -> float:
        """Masks are clamped to this size, which leaves room to add a score or a second mask."""
        return self.largest / 2


FP16 = Format("fp16", FLOAT16, "tensor(float16)", 65504.0, 2.0**-14, 0.01, 11)
BF16 = Format("bf16", BFLOAT16, "tensor(bfloat16)", 255 * 2.0**120, 2.0**-126, 0.05, 8)
FORMATS = {FP16.name: FP16, BF16.name: BF16}
TYPE_NAMES = {FLOAT: "fp32", FLOAT16: FP16.name, BFLOAT16: BF16.name}
