"""JPEG and PNG files as calibration data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from autocast.base import syntax
from autocast.base.errors import CalibrationDataError, UsageError, listing
from autocast.base.log import progress
from autocast.data.columns import Source, spooled
from autocast.data.inputs import Input, show
from autocast.data.readers.formats import Context
from autocast.data.readers.preprocessing import CONFIG, Size, preprocessing_named
from autocast.ir.protos import DeclaredShape

_SUFFIXES = (".jpg", ".jpeg", ".png")
_CHANNELS = (3, 1)


@dataclass(frozen=True)
class _Layout:
    batch: int | None  # None for an input without that axis
    channels: int
    is_channels_first: bool
    size: Size | None  # None if it is free


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def unprepared_images_error(where: object) -> CalibrationDataError:
    return CalibrationDataError(
        f"{where}: images need --preprocess, because a wrong normalisation would go unnoticed. Give imagenet (crop, "
        f"mean and deviation), yolo (letterbox, 0 to 1), raw (0 to 255), or the path of the model's {CONFIG}."
    )


def read_images(files: Sequence[Path], context: Context) -> Iterator[Source]:
    """A source for each batch."""
    name = context.options.preprocess
    if name is None:
        raise unprepared_images_error(files[0])
    if find_spec("PIL") is None:
        raise UsageError("Images need Pillow. Install onnx-autocast with its extra 'images'.")
    from autocast.data.readers.pixels import read_pixels

    spec = _image_input(context)
    layout = _layout(spec, syntax.shape_for(spec.name, syntax.parse_shapes(context.options.input_shapes)))
    steps = preprocessing_named(name)
    if layout.size is None and not steps.has_own_size:
        raise _ask_for_a_shape(spec, "a size")
    if spec.dtype.kind != "f" and steps.scale != 1:
        raise UsageError(f"'{spec.name}' takes {spec.dtype.name}, which cannot hold normalised pixels. Use raw.")
    steps = steps.for_model(layout.size)

    with progress("Reading images", len(files), "image") as step:
        for start in range(0, len(files), layout.batch or 1):
            batch = files[start : start + (layout.batch or 1)]
            images = []
            for file in batch:
                images.append(read_pixels(file, steps, layout.channels))
                step()
            if len({image.shape for image in images}) > 1:
                raise _ask_for_a_shape(spec, "one size for a batch")
            values = np.stack(images).transpose((0, 3, 1, 2) if layout.is_channels_first else (0, 1, 2, 3))
            column = spooled(values if layout.batch else values[0], context.spool)
            label = str(batch[0]) if len(batch) == 1 else f"{batch[0]} to {batch[-1].name}"
            yield Source(label, {spec.name: column}, is_one_feed=layout.batch is None)


def _image_input(context: Context) -> Input:
    required = [spec for spec in context.inputs if spec.required and spec.name not in context.may_be_left_out]
    if len(required) != 1:
        names = listing(spec.name for spec in required)
        raise CalibrationDataError(f"Images can feed one input, but the model takes {names}. Save them all as .npz.")
    return required[0]


def _layout(spec: Input, given: DeclaredShape | None) -> _Layout:
    shape = spec.shape if given is None else given
    if shape is None:
        raise _ask_for_a_shape(spec, "a shape")
    if len(shape) not in (3, 4):
        raise CalibrationDataError(f"'{spec.name}' has the shape {show(shape)}, which is not that of an image.")
    first, middle, last = shape[-3:]
    if (first in _CHANNELS) == (last in _CHANNELS):
        raise _ask_for_a_shape(spec, "an axis of 1 or 3 channels")
    channels, height, width = (first, middle, last) if first in _CHANNELS else (last, first, middle)
    assert isinstance(channels, int)

    size = Size(height, width) if isinstance(height, int) and isinstance(width, int) and height and width else None
    if size is None and (isinstance(height, int) or isinstance(width, int)):
        raise _ask_for_a_shape(spec, "a size")
    batch = None
    if len(shape) == 4:
        declared = (spec.shape or shape)[0]
        batch = declared if isinstance(declared, int) and declared else 1
    return _Layout(batch, channels, first in _CHANNELS, size)


def _ask_for_a_shape(spec: Input, lacking: str) -> CalibrationDataError:
    return CalibrationDataError(
        f"Images need {lacking}, but '{spec.name}' is declared as {show(spec.shape)}. "
        f"Give it, as in --input_shapes '{spec.name}:[1,3,224,224]'."
    )
