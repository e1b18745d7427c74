"""What 16 bits do to a value, written as FP32 operators that any CPU runs.

The emulated model and the search's switched model are both built from these steps, so they round alike.
"""

from __future__ import annotations

from autocast.base.precision import FLOAT
from autocast.ir.builder import NodeBuilder
from autocast.ir.weights import Retype, Step


def add_rounding(add: NodeBuilder, source: str, low_type: int, target: str | None = None) -> str:
    """Add ``source``, rounded to the 16-bit type, as an FP32 tensor, and return its name.

    ONNX Runtime's CPU provider drops the rounding between 16-bit nodes, but honours this adjacent pair of Casts.
    """
    return add("Cast", add("Cast", source, to=low_type), output=target, to=FLOAT)


def rounding_steps(low_type: int) -> list[Step]:
    """The steps that round an FP32 weight to the 16-bit type, and leave it FP32."""
    return [Retype(low_type), Retype(FLOAT)]
