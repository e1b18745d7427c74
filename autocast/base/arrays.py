"""Names for the types of shapes, and of what goes into and comes out of a model."""

from typing import Any

Shape = tuple[int, ...]
Feed = dict[str, Any]  # arrays, and lists of arrays for sequences
Outputs = dict[str, Any]
