"""Splits any output of ONNX Runtime into the tensors that are judged apart."""

from __future__ import annotations

from typing import Any

import numpy as np

from autocast.ir.weights import Array


def members(output: Any) -> list[Array]:
    """A tensor itself; the tensors of a sequence; the values of maps, as one table; nothing for an empty optional."""
    if output is None:
        return []
    if isinstance(output, dict):
        return [np.array(list(output.values()))]
    if not isinstance(output, list):
        return [np.asarray(output)]
    if output and isinstance(output[0], dict):
        return [np.array([list(row.values()) for row in output])]
    return [np.asarray(tensor) for tensor in output]
