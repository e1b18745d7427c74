"""The state that a model starts from: zeros, and empty along an axis that grows."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from autocast.base.arrays import Feed
from autocast.base.errors import CalibrationDataError
from autocast.base.syntax import shape_for
from autocast.data.inputs import Input
from autocast.data.layout import Splitter
from autocast.ir.protos import Dimension

_LENGTH = re.compile("past|seq|len|time|cache|frame|token|total", re.IGNORECASE)


def first_state(
    states: Sequence[Input], others: Sequence[Input], feed: Feed, given_shapes: Mapping[str, tuple[int, ...]]
) -> Feed:
    """The first value of each state, in shapes that fit the ``feed`` of the other inputs."""
    fed = [spec for spec in others if spec.shape and spec.name in feed and not spec.is_sequence]
    sizes: dict[Dimension, int] = {}
    for spec in fed:
        sizes.update(zip(spec.shape or (), feed[spec.name].shape, strict=False))

    batch_dimension: Dimension = 1
    batch = 1
    if fed:
        main = max(fed, key=lambda spec: min(len(spec.shape or ()), 2))
        axis = Splitter(fed).batch_axis(main.shape or ())
        batch_dimension, batch = (main.shape or ())[axis], feed[main.name].shape[axis]
    state = {}
    for spec in states:
        shape = shape_for(spec.name, given_shapes) or _shape(spec, sizes, batch_dimension, batch)
        state[spec.name] = np.zeros(shape, spec.dtype)
    return state


def _shape(spec: Input, sizes: Mapping[Dimension, int], batch_dimension: Dimension, batch: int) -> list[int]:
    if spec.shape is None:
        raise CalibrationDataError(
            f"The model does not declare the rank of the state '{spec.name}'. Give its first shape in --input_shapes."
        )
    # Where the batch is free and no axis has its name, the first nameless one stands for it.
    needs_batch = not isinstance(batch_dimension, int) and (batch_dimension or "") not in spec.shape
    shape = []
    for dimension in spec.shape:
        if isinstance(dimension, int):
            size = dimension
        elif dimension and (dimension == batch_dimension or "batch" in dimension.lower()):
            size, needs_batch = batch, False
        elif _LENGTH.search(dimension or ""):
            size = 0
        elif dimension and dimension in sizes:
            size = sizes[dimension]
        elif needs_batch:
            size, needs_batch = batch, False
        else:
            size = 0
        shape.append(size)
    return shape
