"""JPEG and PNG files as calibration data."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from autocast import parsing, stored
from autocast.data.columns import Input, Source, show, spooled
from autocast.data.formats import Context
from autocast.errors import CalibrationDataError, UsageError, brief, listing
from autocast.graph.protos import DeclaredShape
from autocast.graph.weights import Array
from autocast.log import progress, warn

# What Hugging Face's image processors do where their files say nothing, as of transformers 5.

_RESAMPLE_BILINEAR, _RESAMPLE_BICUBIC = {"resample": 2}, {"resample": 3}


def _normalising(mean: list[float], deviation: list[float]) -> dict[str, Any]:
    return {"do_normalize": True, "image_mean": mean, "image_std": deviation}


def _cropping(side: int) -> dict[str, Any]:
    return {"do_center_crop": True, "crop_size": side}


_HALVES = _normalising([0.5], [0.5])
_IMAGENET = _normalising([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
_OPENAI = _normalising([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711])

_DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {"size": 224, "crop_size": 224, "do_center_crop": False} | _RESAMPLE_BICUBIC | _HALVES,
    "Bit": {"size": 224} | _cropping(224) | _RESAMPLE_BICUBIC | _OPENAI,
    "Blip": {"size": 384, "do_center_crop": False} | _RESAMPLE_BICUBIC | _OPENAI,
    "CLIP": {"size": 224} | _cropping(224) | _RESAMPLE_BICUBIC | _OPENAI,
    "ConvNext": {"size": 384, "crop_pct": 0.875, "do_center_crop": False} | _RESAMPLE_BICUBIC | _HALVES,
    "DeiT": {"size": 256} | _cropping(224) | _RESAMPLE_BICUBIC | _HALVES,
    "Detr": {"size": 800, "max_size": 1333, "do_center_crop": False} | _RESAMPLE_BILINEAR | _IMAGENET,
    "MobileNetV1": {"size": 256} | _cropping(224) | _RESAMPLE_BILINEAR | _HALVES,
    "MobileNetV2": {"size": 256} | _cropping(224) | _RESAMPLE_BILINEAR | _HALVES,
    "MobileViT": {"size": 224, "do_flip_channel_order": True, "do_normalize": False}
    | _cropping(256)
    | _RESAMPLE_BICUBIC,
    "Siglip": {"size": 224, "do_center_crop": False} | _RESAMPLE_BICUBIC | _HALVES,
    "ViT": {"size": 224, "do_center_crop": False} | _RESAMPLE_BILINEAR | _HALVES,
}


def defaults_of(processor: str) -> dict[str, Any] | None:
    """``None`` for a class that autocast was never compared with."""
    return _DEFAULTS.get(re.sub("(ImageProcessor|FeatureExtractor).*", "", processor))


# How an image becomes a model's input: the named recipes, and Hugging Face's ``preprocessor_config.json``.

CONFIG = "preprocessor_config.json"
_JOINT_CONFIG = "processor_config.json"  # where transformers 5 saves a model that also has a tokenizer
_BILINEAR, _LAST_FILTER = 2, 5  # Pillow's numbers
_LARGEST_SIDE = 1 << 14
_UNCROPPED_FROM = 384  # a processor with a `crop_pct` stretches to such a size, and crops nothing
# For these, a `size` that is one number is that of the shorter side. For the others it is a square's.
_BY_SHORTER_SIDE = (
    "Bit",
    "CLIP",
    "ChineseCLIP",
    "ConvNext",
    "Detr",
    "ConditionalDetr",
    "Deformable",
    "Mobile",
    "Yolos",
)
_FLIPS = ("do_flip_channel_order", "do_flip_channels")  # the second is in older files
_KNOWN_STEPS = {"do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_pad", *_FLIPS}
_HARMLESS_STEPS = {"do_convert_rgb", "do_convert_annotations", "do_reduce_labels"}


class Size(NamedTuple):
    height: int
    width: int


class Fit(Enum):
    """How an image is resized."""

    NONE = auto()
    STRETCH = auto()  # to `size`
    COVER = auto()  # in proportion, until it covers `size`; but no side beyond `longest`
    WITHIN = auto()  # in proportion, into `size`
    LETTERBOX = auto()  # in proportion, into `size`, centred on grey


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, then ``(pixel * scale - mean) / deviation``."""

    fit: Fit
    size: Size | None = None
    longest: int | None = None
    crop: Size | None = None
    filter: int = _BILINEAR
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)
    is_bgr: bool = False
    has_own_size: bool = True

    def for_model(self, wanted: Size | None) -> Preprocessing:
        """This preprocessing, giving the size that the model takes."""
        if wanted is None or wanted == self.crop:
            return self
        if self.crop is None or self.size is None:
            return replace(self, fit=self.fit if self.fit is Fit.LETTERBOX else Fit.STRETCH, size=wanted, crop=None)
        height = int(wanted.height * self.size.height / self.crop.height)
        width = int(wanted.width * self.size.width / self.crop.width)
        return replace(self, size=Size(height, width), crop=wanted)


NAMED = {
    "imagenet": Preprocessing(
        Fit.COVER,
        Size(256, 256),
        crop=Size(224, 224),
        scale=1 / 255,
        mean=(0.485, 0.456, 0.406),
        deviation=(0.229, 0.224, 0.225),
        has_own_size=False,
    ),
    "yolo": Preprocessing(Fit.LETTERBOX, scale=1 / 255, has_own_size=False),
    "raw": Preprocessing(Fit.NONE),
}


def settings_files(text: str) -> list[Path]:
    """The file that ``--preprocess`` reads; none for a named recipe."""
    path = Path(text)
    if path.is_dir():
        path /= CONFIG if (path / CONFIG).exists() else _JOINT_CONFIG
    return [] if text in NAMED else [path]


def preprocessing_named(text: str) -> Preprocessing:
    if text in NAMED:
        return NAMED[text]
    config = _settings(*settings_files(text))
    for key, entry in config.items():
        is_step = key.startswith("do_") or key in ("keep_aspect_ratio", "pad_size", "rescale_offset", "include_top")
        if is_step and entry.value and key not in _KNOWN_STEPS | _HARMLESS_STEPS:
            entry.refuse("is a step that autocast cannot do. Run the processor yourself, and save its arrays as .npz.")
    return _with_normalisation(_geometry(config), config)


def _settings(path: Path) -> stored.Entry:
    """What the file says, and its class's defaults for the rest."""
    config = stored.read_any_json(path)
    if "image_processor" in config.of(dict):
        config = config["image_processor"]
    given = {key: value for key, value in config.of(dict).items() if value is not None}
    processor = _processor(config)
    defaults = defaults_of(processor)
    if defaults is not None:
        if "do_flip_channels" in given:
            given.setdefault("do_flip_channel_order", given["do_flip_channels"])
        return replace(config, value=defaults | given)

    if not any(key in given for key in ("image_mean", "do_normalize", "do_rescale", "size")):
        raise UsageError(f"{path}: this does not describe an image processor. Give the model's {CONFIG}.")
    if processor:
        for key in ("do_normalize", *["do_center_crop"] * ("crop_size" in given)):
            if key not in given:
                raise UsageError(
                    f"{path}: it lacks '{key}', and autocast does not know a {processor}'s default. Add it."
                )
        warn(f"{path}: a {processor} may do more than its file says. Compare its arrays, or save them as .npz.")
    return replace(config, value=given)


def _processor(config: stored.Entry) -> str:
    return str(config.value.get("image_processor_type") or config.value.get("feature_extractor_type") or "")


def _says(config: stored.Entry, key: str, default: bool) -> bool:
    return config[key].of(bool) if key in config.value else default


def _geometry(config: stored.Entry) -> Preprocessing:
    crop = _sides(config["crop_size"]) if _says(config, "do_center_crop", False) else None
    if not _says(config, "do_resize", True):
        return Preprocessing(Fit.NONE, crop=crop)
    processor = _processor(config)
    resample = _whole(config["resample"], 0, _LAST_FILTER) if "resample" in config.value else _BILINEAR

    if "size" not in config.value:
        config.refuse("gives no 'size' to resize to. Run the processor yourself, and save its arrays as .npz.")
    size = config["size"]
    if isinstance(size.value, dict) and size.value.get("max_height"):
        bounds = Size(_side(size["max_height"]), _side(size["max_width"]))
        return Preprocessing(Fit.WITHIN, bounds, crop=crop, filter=resample)
    if isinstance(size.value, dict) and size.value.get("shortest_edge"):
        shortest, longest = size["shortest_edge"], size["longest_edge"] if size.value.get("longest_edge") else None
    elif isinstance(size.value, int | float) and processor.startswith(_BY_SHORTER_SIDE):
        shortest, longest = size, config["max_size"] if "max_size" in config.value else None
    else:
        return Preprocessing(Fit.STRETCH, _sides(size), crop=crop, filter=resample)

    side = _side(shortest)
    if "crop_pct" in config.value and crop is None:
        if side >= _UNCROPPED_FROM:
            return Preprocessing(Fit.STRETCH, Size(side, side), filter=resample)
        share = config["crop_pct"].number()
        if not 0.1 <= share <= 1:
            config["crop_pct"].refuse("must lie between 0.1 and 1.")
        crop, side = Size(side, side), int(side / share)
    return Preprocessing(Fit.COVER, Size(side, side), None if longest is None else _side(longest), crop, resample)


def _with_normalisation(geometry: Preprocessing, config: stored.Entry) -> Preprocessing:
    changes: dict[str, Any] = {"is_bgr": any(_says(config, key, False) for key in _FLIPS)}
    if _says(config, "do_rescale", True):
        changes["scale"] = config["rescale_factor"].number() if "rescale_factor" in config.value else 1 / 255
    if _says(config, "do_normalize", "image_mean" in config.value):
        changes |= {"mean": _per_channel(config["image_mean"]), "deviation": _per_channel(config["image_std"])}
        if not min(changes["deviation"]) > 0:
            config["image_std"].refuse("must be above 0.")
    return replace(geometry, **changes)


def _per_channel(entry: stored.Entry) -> tuple[float, ...]:
    items = entry.elements() if isinstance(entry.value, list) else [entry]
    if len(items) not in (1, 3):
        entry.refuse("must be one number, or three.")
    return tuple(item.number() for item in items)


def _sides(entry: stored.Entry) -> Size:
    if isinstance(entry.value, dict):
        return Size(_side(entry["height"]), _side(entry["width"]))
    if isinstance(entry.value, list) and len(entry.value) == 2:
        return Size(*map(_side, entry.elements()))
    return Size(_side(entry), _side(entry))


def _side(entry: stored.Entry) -> int:
    return _whole(entry, 1, _LARGEST_SIDE)


def _whole(entry: stored.Entry, least: int, most: int) -> int:
    number = entry.number()
    if not number.is_integer() or not least <= number <= most:
        entry.refuse(f"must be a whole number from {least} to {most}.")
    return int(number)


# Decodes an image with Pillow, and carries out its preprocessing.

if TYPE_CHECKING:
    from PIL import Image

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
    from PIL import Image, ImageOps

    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, and not scale it
        return Image.fromarray(np.round(np.asarray(image) / _EIGHT_IN_SIXTEEN_BITS).astype(np.uint8))
    return image.convert("RGBA") if image.mode == "P" else image


def _resize(image: Image.Image, steps: Preprocessing) -> Image.Image:
    from PIL import Image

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


# JPEG and PNG files as calibration data.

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

    spec = _image_input(context)
    layout = _layout(spec, parsing.shape_for(spec.name, parsing.parse_shapes(context.options.input_shapes)))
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
