"""What 16 bits do to a value, written as FP32 operators that any CPU runs.

The emulated model and the search's switched model are both built from these steps, so they round alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from autocast.base.precision import FLOAT
from autocast.ir.weights import Retype, Step


class Builder(Protocol):
    """Takes new nodes: an ``Editor`` for the graph itself, or a branch of an If."""

    def name(self, wanted: str) -> str: ...

    def add(self, op: str, inputs: Sequence[str], output: str, **attributes: Any) -> str: ...


def add_rounding(builder: Builder, source: str, target: str, low_type: int) -> None:
    """Write ``source``, rounded to the 16-bit type, as the FP32 tensor ``target``.

    ONNX Runtime's CPU provider drops the rounding between 16-bit nodes, but honours this adjacent pair of Casts.
    """
    narrow = builder.add("Cast", [source], builder.name(f"{target}_narrow"), to=low_type)
    builder.add("Cast", [narrow], target, to=FLOAT)


def rounding_steps(low_type: int) -> list[Step]:
    """The same for an FP32 weight."""
    return [Retype(low_type), Retype(FLOAT)]
