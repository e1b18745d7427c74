"""Reads JPEG and PNG files as calibration data.

A model does not say how its images were resized and normalized in training. A wrong guess would give wrong ranges and
no error. So the images go through the model's own Hugging Face processor, or through the recipe that ``--preprocess``
names ("imagenet", "yolo" or "raw"). The steps of a recipe are::

    resize -> (pixel * scale - mean) / deviation

The model's input gives the rest: channels first or last, the batch size, and the image size if that is fixed.
Pillow is an optional dependency, and is imported only when an image is read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from autocast.data import processors
from autocast.data.columns import Input, Source, show
from autocast.data.formats import OTHER_WAYS, Context
from autocast.data.processors import IMAGES
from autocast.errors import CalibrationDataError, UsageError, brief
from autocast.graph.protos import DeclaredShape
from autocast.graph.weights import Array

if TYPE_CHECKING:
    from PIL import Image


class _Size(NamedTuple):
    height: int
    width: int


# The named recipes

_LETTERBOX_GREY = 114  # as in Ultralytics' YOLO
_IMAGENET_SIDE, _IMAGENET_CROP = 256, 224  # pixels of the shorter side, before and after the crop


def _stretch(image: Image.Image, size: _Size) -> Image.Image:
    from PIL import Image

    return image.resize(size[::-1], Image.Resampling.BILINEAR)


def _crop_centre(image: Image.Image, size: _Size) -> Image.Image:
    """Resize in proportion until the image covers 256/224 of ``size``, rounding the free side down, and crop it."""
    height, width = (side * _IMAGENET_SIDE // _IMAGENET_CROP for side in size)
    if height * image.width >= width * image.height:
        width = height * image.width // image.height
    else:
        height = width * image.height // image.width
    top, left = (height - size.height) // 2, (width - size.width) // 2
    return _stretch(image, _Size(height, width)).crop((left, top, left + size.width, top + size.height))


def _letterbox(image: Image.Image, size: _Size) -> Image.Image:
    """Resize in proportion until the image fits into ``size``, and centre it on a grey background."""
    from PIL import Image

    factor = min(size.height / image.height, size.width / image.width)
    inner = _Size(max(round(image.height * factor), 1), max(round(image.width * factor), 1))
    canvas = Image.new(image.mode, size[::-1], (_LETTERBOX_GREY,) * len(image.getbands()))
    corner = ((size.width - inner.width) // 2, (size.height - inner.height) // 2)
    # Ultralytics interpolates between four pixels, where Pillow's resize would average over all that a pixel covers.
    stretch = (image.width / inner.width, 0, 0, 0, image.height / inner.height, 0)
    canvas.paste(image.transform(inner[::-1], Image.Transform.AFFINE, stretch, Image.Resampling.BILINEAR), corner)
    return canvas


@dataclass(frozen=True)
class _Recipe:
    resize: Callable[[Image.Image, _Size], Image.Image]
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)

    def pixels(self, image: Image.Image, size: _Size | None) -> Array:
        """Return the preprocessed image as float32, in the shape [channels, height, width]."""
        pixels = np.atleast_3d(np.asarray(image if size is None else self.resize(image, size), np.float64))
        mean, deviation = np.array(self.mean), np.array(self.deviation)
        if image.mode == "L":
            mean, deviation = mean.mean(keepdims=True), deviation.mean(keepdims=True)
        return np.asarray((pixels * self.scale - mean) / deviation, np.float32).transpose(2, 0, 1)


_RECIPES = {
    "imagenet": _Recipe(_crop_centre, 1 / 255, mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225)),
    "yolo": _Recipe(_letterbox, 1 / 255),
    "raw": _Recipe(_stretch),
}


# Feeding the model

_CHANNELS = (3, 1)
_EIGHT_IN_SIXTEEN_BITS = 257  # 65535 / 255


@dataclass(frozen=True)
class _Layout:
    """The axes of the model's image input. The defaults are those of Hugging Face's processors."""

    has_batch_axis: bool = True
    channels: int = 3
    is_channels_first: bool = True
    size: _Size | None = None  # None if it is free


def _decode(path: Path, channels: int) -> Image.Image:
    """Return the image turned upright, as its EXIF data says, with eight bits for each of the channels."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, and not scale it
            image = Image.fromarray(np.round(np.asarray(image) / _EIGHT_IN_SIXTEEN_BITS).astype(np.uint8))
        elif image.mode == "P":
            image = image.convert("RGBA")
        return image.convert("L" if channels == 1 else "RGB")
    except Exception as error:  # Pillow's decoders, and its EXIF parser, raise all kinds
        raise CalibrationDataError(f"{path}: cannot read this image ({brief(error)}). Remove or replace it.") from error


def read_images(files: Sequence[Path], context: Context) -> Iterator[Source]:
    """Preprocess the images, and yield a source of feeds for each batch of them."""
    if context.options.preprocess is None and processors.find_processor(IMAGES, context) is None:
        raise CalibrationDataError(
            f"{files[0]}: images need --preprocess, because a wrong normalisation would go unnoticed. Give imagenet "
            "(crop, mean and deviation), yolo (letterbox, 0 to 1), raw (0 to 255), or the path of the model's "
            f"preprocessor_config.json. {OTHER_WAYS}"
        )
    IMAGES.require("PIL")
    recipe = _RECIPES.get(context.options.preprocess or "")
    processor = None if recipe else processors.load_processor(IMAGES, context, files[0])
    spec = processors.main_input("pixel_values", context, files[0])
    shape = processors.shape_of(spec, context)
    layout = _Layout()
    if recipe is None:
        with suppress(CalibrationDataError):  # a processor knows the shape itself, which may be that of patches
            layout = _layout(spec, shape)
    else:
        layout = _layout(spec, shape)
        if layout.size is None and recipe is not _RECIPES["raw"]:
            raise _ask_for_a_shape(spec, "a size")
        if spec.dtype.kind != "f" and recipe.scale != 1:
            raise UsageError(f"'{spec.name}' takes {spec.dtype.name}, which cannot hold normalised pixels. Use raw.")

    def preprocess(batch: list[Path]) -> dict[str, Array]:
        images = [_decode(file, layout.channels) for file in batch]
        if recipe is None:
            arrays = _processed(processor, images, layout)
        else:
            pixels = [recipe.pixels(image, layout.size) for image in images]
            if len({each.shape for each in pixels}) > 1:
                raise _ask_for_a_shape(spec, "one size for a batch")
            arrays = {"pixel_values": np.stack(pixels)}
        for mask in context.inputs:  # Optimum exports DETR with a mask of 64 by 64, for images of any size
            if mask.name == "pixel_mask" and mask.name in arrays:
                arrays[mask.name] = _sampled(arrays[mask.name], mask.dims)
        values = arrays["pixel_values"]
        return arrays | {spec.name: values if layout.is_channels_first else np.moveaxis(values, -3, -1)}

    samples = [(str(file), file) for file in files]
    yield from processors.in_batches(samples, preprocess, spec, context, layout.has_batch_axis)


def _processed(processor: Any, images: list[Image.Image], layout: _Layout) -> dict[str, Array]:
    """Run a Hugging Face processor. If it gives another size than the model takes, the images are stretched to that."""
    arrays = processor(images, return_tensors="np")
    pixels = arrays["pixel_values"]
    if layout.size is not None and pixels.shape[-2:] != layout.size:
        stretched = [_stretch(image, layout.size) for image in images]
        sizes = {"pad_size": layout.size._asdict()} if getattr(processor, "pad_size", None) else {}
        arrays = processor(stretched, do_resize=False, do_center_crop=False, return_tensors="np", **sizes)
    return dict(arrays)


def _sampled(mask: Array, shape: DeclaredShape) -> Array:
    """Resize a batch of masks to the sizes that ``shape`` fixes, by taking the nearest pixel."""
    for axis, size in enumerate(shape):
        if axis > 0 and isinstance(size, int):
            mask = mask.take(np.arange(size) * mask.shape[axis] // size, axis)
    return mask


def _layout(spec: Input, shape: DeclaredShape | None) -> _Layout:
    """Tell the axes apart by their sizes, in the shape from --input_shapes or else in the declared one."""
    if shape is None:
        raise _ask_for_a_shape(spec, "a shape")
    if len(shape) not in (3, 4):
        raise CalibrationDataError(f"'{spec.name}' has the shape {show(shape)}, which is not that of an image.")
    first, middle, last = shape[-3:]
    if (first in _CHANNELS) == (last in _CHANNELS):
        raise _ask_for_a_shape(spec, "an axis of 1 or 3 channels")
    channels, height, width = (first, middle, last) if first in _CHANNELS else (last, first, middle)
    assert isinstance(channels, int)

    size = _Size(height, width) if isinstance(height, int) and isinstance(width, int) and height and width else None
    if size is None and (isinstance(height, int) or isinstance(width, int)):
        raise _ask_for_a_shape(spec, "a size")
    return _Layout(len(shape) == 4, channels, first in _CHANNELS, size)


def _ask_for_a_shape(spec: Input, lacking: str) -> CalibrationDataError:
    return CalibrationDataError(
        f"Images need {lacking}, but '{spec.name}' is declared as {show(spec.shape)}. "
        f"Give it, as in --input_shapes '{spec.name}:[1,3,224,224]'."
    )
