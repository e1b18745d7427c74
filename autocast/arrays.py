"""The types that all layers share: shapes, feeds, ONNX's float types, and the properties of FP16 and BF16.

This module imports neither NumPy nor onnx, so that the command line can parse its options quickly.
"""

from dataclasses import dataclass
from typing import Any

Shape = tuple[int, ...]
Feed = dict[str, Any]  # the inputs of one run, by name: arrays, or lists of arrays for sequences
Outputs = dict[str, Any]


# The values of onnx.TensorProto.DataType.
FLOAT, FLOAT16, DOUBLE, BFLOAT16 = 1, 10, 11, 16
LOW_TYPES = (FLOAT16, BFLOAT16)
FLOAT_TYPES = (FLOAT, DOUBLE, *LOW_TYPES)


@dataclass(frozen=True)
class Format:
    """A 16-bit floating-point format."""

    name: str
    onnx_type: int
    schema_type: str  # as operator schemas write the type
    largest: float  # the largest finite value
    smallest_normal: float
    default_tolerance: float  # the relative error of the outputs that a conversion may have
    significant_bits: int  # including the implicit leading bit

    @property
    def label(self) -> str:
        return self.name.upper()

    @property
    def exact_integers(self) -> int:
        """The limit up to which the format holds every integer exactly."""
        return 1 << self.significant_bits

    @property
    def mask_limit(self) -> float:
        """The magnitude to which attention masks are clamped, which leaves room to add a score or a second mask."""
        return self.largest / 2


FP16 = Format("fp16", FLOAT16, "tensor(float16)", 65504.0, 2.0**-14, 0.01, 11)
BF16 = Format("bf16", BFLOAT16, "tensor(bfloat16)", 255 * 2.0**120, 2.0**-126, 0.05, 8)
FORMATS = {FP16.name: FP16, BF16.name: BF16}
TYPE_NAMES = {FLOAT: "fp32", FLOAT16: FP16.name, BFLOAT16: BF16.name}
