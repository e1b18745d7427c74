"""Decodes an image with Pillow, and carries out its preprocessing."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from autocast.base.errors import CalibrationDataError, brief
from autocast.data.readers.preprocessing import Fit, Preprocessing, Size
from autocast.ir.weights import Array

_LETTERBOX_GREY = 114
_EIGHT_IN_SIXTEEN_BITS = 257


def read_pixels(path: Path, steps: Preprocessing, channels: int) -> Array:
    """The image as float32, in the shape [height, width, channels]."""
    try:
        image = _decode(path).convert("L" if channels == 1 else "RGB")
    except Exception as error:  # Pillow's decoders, and its EXIF parser, raise all kinds
        raise CalibrationDataError(f"{path}: cannot read this image ({brief(error)}). Remove or replace it.") from error
    image = _resize(image, steps)
    if steps.crop is not None:
        top, left = (image.height - steps.crop.height) // 2, (image.width - steps.crop.width) // 2
        image = image.crop((left, top, left + steps.crop.width, top + steps.crop.height))
    pixels = np.asarray(image, np.float64).reshape(image.height, image.width, channels)
    mean, deviation = np.array(steps.mean), np.array(steps.deviation)
    if channels == 1:
        mean, deviation = mean.mean(keepdims=True), deviation.mean(keepdims=True)
    pixels = (pixels * steps.scale - mean) / deviation
    return np.asarray(pixels[..., ::-1] if steps.is_bgr else pixels, np.float32)


def _decode(path: Path) -> Image.Image:
    """Upright, with eight bits for each channel."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, and not scale it
        return Image.fromarray(np.round(np.asarray(image) / _EIGHT_IN_SIXTEEN_BITS).astype(np.uint8))
    return image.convert("RGBA") if image.mode == "P" else image


def _resize(image: Image.Image, steps: Preprocessing) -> Image.Image:
    if steps.size is None:
        return image
    own = Size(image.height, image.width)
    if steps.fit is Fit.STRETCH:
        return image.resize(steps.size[::-1], steps.filter)
    if steps.fit is Fit.COVER:
        return image.resize(_covering(own, steps.size, steps.longest)[::-1], steps.filter)
    factor = min(steps.size.height / own.height, steps.size.width / own.width)
    if steps.fit is Fit.WITHIN:
        return image.resize((max(int(own.width * factor), 1), max(int(own.height * factor), 1)), steps.filter)
    inner = Size(max(round(own.height * factor), 1), max(round(own.width * factor), 1))
    canvas = Image.new(image.mode, steps.size[::-1], (_LETTERBOX_GREY,) * len(image.getbands()))
    corner = ((steps.size.width - inner.width) // 2, (steps.size.height - inner.height) // 2)
    # Ultralytics interpolates between four pixels, where Pillow's resize would average over all that a pixel covers.
    stretch = (own.width / inner.width, 0, 0, 0, own.height / inner.height, 0)
    canvas.paste(image.transform(inner[::-1], Image.Transform.AFFINE, stretch, Image.Resampling.BILINEAR), corner)
    return canvas


def _covering(own: Size, size: Size, longest: int | None) -> Size:
    """The least size in the image's proportions that covers ``size``. The free side is rounded down."""
    if size.height * own.width >= size.width * own.height:
        covering = Size(size.height, size.height * own.width // own.height)
    else:
        covering = Size(size.width * own.height // own.width, size.width)
    if longest is None or max(covering) <= longest:
        return covering
    return Size(*(max(round(side * longest / max(own)), 1) for side in own))
