"""Reads JPEG and PNG files as calibration data.

A model does not say how its images were resized and normalized in training. A wrong guess would give wrong ranges and
no error, so the user must say it with ``--preprocess``. That names a recipe ("imagenet", "yolo" or "raw"), or the
``preprocessor_config.json`` of a Hugging Face image processor. Either becomes a ``_Preprocessing``, whose steps are::

    resize -> crop the centre -> (pixel * scale - mean) / deviation -> RGB or BGR

A processor's file leaves out the settings that are its class's defaults, so the defaults of the common classes are
listed here. A step that this module cannot do is refused, never skipped.

The model's input gives the rest: channels first or last, the batch size, and the image size if that is fixed.
Pillow is an optional dependency, and is imported only when an image is read.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from autocast import parsing, stored
from autocast.data.columns import Input, Source, show, spooled
from autocast.data.formats import Context
from autocast.errors import CalibrationDataError, UsageError, brief, listing
from autocast.graph.protos import DeclaredShape
from autocast.graph.weights import Array
from autocast.log import progress, warn

if TYPE_CHECKING:
    from PIL import Image

_CONFIG = "preprocessor_config.json"
_JOINT_CONFIG = "processor_config.json"  # where transformers 5 saves the settings of a model that also has a tokenizer
_BILINEAR, _BICUBIC, _LAST_FILTER = 2, 3, 5  # Pillow's numbers for its resampling filters
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# The steps of preprocessing


class _Size(NamedTuple):
    height: int
    width: int


class _Fit(Enum):
    """How an image is resized."""

    NONE = auto()
    STRETCH = auto()  # to `size`
    COVER = auto()  # in proportion, until it covers `size`; but no side beyond `longest`
    WITHIN = auto()  # in proportion, into `size`
    LETTERBOX = auto()  # in proportion, into `size`, centred on a grey background


@dataclass(frozen=True)
class _Preprocessing:
    """Resize, crop the centre, then ``(pixel * scale - mean) / deviation``."""

    fit: _Fit
    size: _Size | None = None
    longest: int | None = None
    crop: _Size | None = None
    filter: int = _BILINEAR
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)
    is_bgr: bool = False
    has_own_size: bool = True  # if false, the model or --input_shapes must give the size

    def for_model(self, wanted: _Size | None) -> _Preprocessing:
        """Return these steps, changed to give the size that the model takes. A crop keeps its share of the image."""
        if wanted is None or wanted == self.crop:
            return self
        if self.crop is None or self.size is None:
            return replace(self, fit=self.fit if self.fit is _Fit.LETTERBOX else _Fit.STRETCH, size=wanted, crop=None)
        height = int(wanted.height * self.size.height / self.crop.height)
        width = int(wanted.width * self.size.width / self.crop.width)
        return replace(self, size=_Size(height, width), crop=wanted)


_RECIPES = {
    "imagenet": _Preprocessing(
        _Fit.COVER,
        _Size(256, 256),
        crop=_Size(224, 224),
        scale=1 / 255,
        mean=_IMAGENET_MEAN,
        deviation=_IMAGENET_STD,
        has_own_size=False,
    ),
    "yolo": _Preprocessing(_Fit.LETTERBOX, scale=1 / 255, has_own_size=False),
    "raw": _Preprocessing(_Fit.NONE),
}


# Hugging Face's image processors

_HALVES = {"do_normalize": True, "image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"do_normalize": True, "image_mean": _IMAGENET_MEAN, "image_std": _IMAGENET_STD}
_OPENAI_MEAN, _OPENAI_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_OPENAI = {"do_normalize": True, "image_mean": _OPENAI_MEAN, "image_std": _OPENAI_STD}
_CROP = {"do_center_crop": True, "crop_size": 224}

# The defaults of each class in transformers 5, where they differ from those of ``_Processor``.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {"size": 224, "resample": _BICUBIC, "crop_size": 224, **_HALVES},
    "Bit": {"size": 224, "resample": _BICUBIC, **_CROP, **_OPENAI},
    "Blip": {"size": 384, "resample": _BICUBIC, **_OPENAI},
    "CLIP": {"size": 224, "resample": _BICUBIC, **_CROP, **_OPENAI},
    "ConvNext": {"size": 384, "resample": _BICUBIC, "crop_pct": 0.875, **_HALVES},
    "DeiT": {"size": 256, "resample": _BICUBIC, **_CROP, **_HALVES},
    "Detr": {"size": 800, "max_size": 1333, **_IMAGENET},
    "MobileNetV1": {"size": 256, **_CROP, **_HALVES},
    "MobileNetV2": {"size": 256, **_CROP, **_HALVES},
    "MobileViT": {"size": 224, "resample": _BICUBIC, **_CROP, "crop_size": 256, "do_flip_channel_order": True},
    "Siglip": {"size": 224, "resample": _BICUBIC, **_HALVES},
    "ViT": {"size": 224, **_HALVES},
}
# For these classes, a `size` that is one number is that of the shorter side. For the others it is that of a square.
_BY_SHORTER_SIDE = re.compile("Bit|CLIP|ChineseCLIP|ConvNext|Detr|ConditionalDetr|Deformable|Mobile|Yolos")
_UNCROPPED_FROM = 384  # from this size on, a processor with a `crop_pct` stretches the image and crops nothing
_IGNORED_STEPS = ("do_pad", "do_convert_rgb", "do_convert_annotations", "do_reduce_labels")
_DO_IT_YOURSELF = "Run the processor yourself, and save its arrays as .npz."

_Side = Annotated[int, Meta(ge=1, le=1 << 14)]
# A pair is a list here, because msgspec 0.23 crashes on a union of a fixed-length tuple and a constrained integer.
_Sides = _Side | list[_Side] | dict[str, _Side | None]
_Positive = Annotated[float, Meta(gt=0)]


class _Processor(Struct):
    """The keys of a processor's file that this module follows."""

    do_resize: bool = True
    size: _Sides | None = None
    max_size: _Side | None = None
    resample: Annotated[int, Meta(ge=0, le=_LAST_FILTER)] = _BILINEAR
    do_center_crop: bool = False
    crop_size: _Sides | None = None
    crop_pct: float | None = None
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = False
    image_mean: float | tuple[float, ...] = ()
    image_std: _Positive | tuple[_Positive, ...] = ()
    do_flip_channel_order: bool = False
    do_flip_channels: bool = False  # the same, in older files


def settings_files(text: str) -> list[Path]:
    """Return the file that this value of ``--preprocess`` reads, or no file for a named recipe."""
    path = Path(text)
    if path.is_dir():
        path /= _CONFIG if (path / _CONFIG).exists() else _JOINT_CONFIG
    return [] if text in _RECIPES else [path]


def _read_processor(path: Path) -> _Preprocessing:
    """Return the steps that a processor's file describes."""
    document = stored.read_json(path)
    with stored.naming(path):
        table = stored.convert(document, dict[str, Any])
        table = stored.convert(table.get("image_processor", table), dict[str, Any], "image_processor")
        given = {key: value for key, value in table.items() if value is not None}
        class_name = str(given.get("image_processor_type") or given.get("feature_extractor_type") or "")
        settings = _with_defaults(given, class_name, path)
        for key, value in settings.items():
            is_step = key.startswith("do_") or key in ("keep_aspect_ratio", "pad_size", "rescale_offset", "include_top")
            if is_step and value and key not in (*_Processor.__struct_fields__, *_IGNORED_STEPS):
                raise UsageError(f"'{key}' is a step that autocast cannot do. {_DO_IT_YOURSELF}")
        config = stored.convert(settings, _Processor)
        return replace(
            _geometry(config, class_name),
            filter=config.resample,
            scale=config.rescale_factor if config.do_rescale else 1.0,
            mean=_per_channel(config.image_mean, "image_mean") if config.do_normalize else (0.0,),
            deviation=_per_channel(config.image_std, "image_std") if config.do_normalize else (1.0,),
            is_bgr=config.do_flip_channel_order or config.do_flip_channels,
        )


def _with_defaults(given: dict[str, Any], class_name: str, path: Path) -> dict[str, Any]:
    """Add the defaults of the processor's class. If the class is unknown, the file must leave nothing to guess."""
    defaults = _DEFAULTS.get(re.sub("(ImageProcessor|FeatureExtractor).*", "", class_name))
    if defaults is not None:
        if "do_flip_channels" in given:
            given.setdefault("do_flip_channel_order", given["do_flip_channels"])
        return defaults | given

    if given.keys().isdisjoint(("image_mean", "do_normalize", "do_rescale", "size")):
        raise UsageError(f"this does not describe an image processor. Give the model's {_CONFIG}.")
    if class_name:
        needed = ["do_normalize", "do_center_crop"] if "crop_size" in given else ["do_normalize"]
        for key in needed:
            if key not in given:
                raise UsageError(f"it lacks '{key}', and autocast does not know a {class_name}'s default. Add it.")
        warn(f"{path}: a {class_name} may do more than its file says. Compare its arrays, or save them as .npz.")
    return {"do_normalize": "image_mean" in given} | given


def _geometry(config: _Processor, class_name: str) -> _Preprocessing:
    """Return the resizing and the cropping. Which kind of resizing is meant follows from the form of ``size``."""
    crop = _as_size(config.crop_size, "crop_size") if config.do_center_crop else None
    if not config.do_resize:
        return _Preprocessing(_Fit.NONE, crop=crop)
    size = config.size
    if size is None:
        raise UsageError(f"the file gives no 'size' to resize to. {_DO_IT_YOURSELF}")
    if isinstance(size, int) and _BY_SHORTER_SIDE.match(class_name):
        size = {"shortest_edge": size, "longest_edge": config.max_size}
    edges = size if isinstance(size, dict) else {}
    if edges.get("max_height"):
        return _Preprocessing(_Fit.WITHIN, _as_size(size, "size", prefix="max_"), crop=crop)
    side = edges.get("shortest_edge")
    if side is None:
        return _Preprocessing(_Fit.STRETCH, _as_size(size, "size"), crop=crop)

    if config.crop_pct is not None and crop is None:  # as in ConvNeXt: resize to side / crop_pct, then crop to side
        if side >= _UNCROPPED_FROM:
            return _Preprocessing(_Fit.STRETCH, _Size(side, side))
        if not 0.1 <= config.crop_pct <= 1:
            raise UsageError(f"'crop_pct' must lie between 0.1 and 1, not {config.crop_pct}.")
        crop, side = _Size(side, side), int(side / config.crop_pct)
    return _Preprocessing(_Fit.COVER, _Size(side, side), edges.get("longest_edge"), crop)


def _as_size(sides: _Sides | None, key: str, prefix: str = "") -> _Size:
    if isinstance(sides, int):
        return _Size(sides, sides)
    if isinstance(sides, list) and len(sides) == 2:
        return _Size(*sides)
    table = sides if isinstance(sides, dict) else {}
    height, width = table.get(f"{prefix}height"), table.get(f"{prefix}width")
    if height is None or width is None:
        raise UsageError(f"'{key}' must give a {prefix}height and a {prefix}width, not {sides!r:.60}.")
    return _Size(height, width)


def _per_channel(value: float | tuple[float, ...], key: str) -> tuple[float, ...]:
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, 3):
        raise UsageError(f"'{key}' must hold one number or three, but it holds {len(values)}.")
    return values


# Preprocessing one image

_LETTERBOX_GREY = 114  # as in Ultralytics' YOLO
_EIGHT_IN_SIXTEEN_BITS = 257  # 65535 / 255


def _read_pixels(path: Path, steps: _Preprocessing, channels: int) -> Array:
    """Return the preprocessed image as float32, in the shape [height, width, channels]."""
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
    """Return the image turned upright, as its EXIF data says, with eight bits for each channel."""
    from PIL import Image, ImageOps

    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, and not scale it
        return Image.fromarray(np.round(np.asarray(image) / _EIGHT_IN_SIXTEEN_BITS).astype(np.uint8))
    return image.convert("RGBA") if image.mode == "P" else image


def _resize(image: Image.Image, steps: _Preprocessing) -> Image.Image:
    from PIL import Image

    if steps.size is None:
        return image
    own = _Size(image.height, image.width)
    if steps.fit is _Fit.STRETCH:
        return image.resize(steps.size[::-1], steps.filter)
    if steps.fit is _Fit.COVER:
        return image.resize(_covering(own, steps.size, steps.longest)[::-1], steps.filter)
    factor = min(steps.size.height / own.height, steps.size.width / own.width)
    if steps.fit is _Fit.WITHIN:
        return image.resize((max(int(own.width * factor), 1), max(int(own.height * factor), 1)), steps.filter)
    inner = _Size(max(round(own.height * factor), 1), max(round(own.width * factor), 1))
    canvas = Image.new(image.mode, steps.size[::-1], (_LETTERBOX_GREY,) * len(image.getbands()))
    corner = ((steps.size.width - inner.width) // 2, (steps.size.height - inner.height) // 2)
    # Ultralytics interpolates between four pixels, where Pillow's resize would average over all that a pixel covers.
    stretch = (own.width / inner.width, 0, 0, 0, own.height / inner.height, 0)
    canvas.paste(image.transform(inner[::-1], Image.Transform.AFFINE, stretch, Image.Resampling.BILINEAR), corner)
    return canvas


def _covering(own: _Size, size: _Size, longest: int | None) -> _Size:
    """Return the smallest size in the image's proportions that covers ``size``. The free side is rounded down."""
    if size.height * own.width >= size.width * own.height:
        covering = _Size(size.height, size.height * own.width // own.height)
    else:
        covering = _Size(size.width * own.height // own.width, size.width)
    if longest is None or max(covering) <= longest:
        return covering
    return _Size(*(max(round(side * longest / max(own)), 1) for side in own))


# Feeding the model

_SUFFIXES = (".jpg", ".jpeg", ".png")
_CHANNELS = (3, 1)


@dataclass(frozen=True)
class _Layout:
    """The axes of the model's image input."""

    batch: int | None  # None for an input without that axis
    channels: int
    is_channels_first: bool
    size: _Size | None  # None if it is free


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def unprepared_images_error(where: object) -> CalibrationDataError:
    return CalibrationDataError(
        f"{where}: images need --preprocess, because a wrong normalisation would go unnoticed. Give imagenet (crop, "
        f"mean and deviation), yolo (letterbox, 0 to 1), raw (0 to 255), or the path of the model's {_CONFIG}."
    )


def read_images(files: Sequence[Path], context: Context) -> Iterator[Source]:
    """Preprocess the images, and yield a source of feeds for each batch of them."""
    name = context.options.preprocess
    if name is None:
        raise unprepared_images_error(files[0])
    if find_spec("PIL") is None:
        raise UsageError("Images need Pillow. Install onnx-autocast with its extra 'images'.")

    spec = _image_input(context)
    layout = _layout(spec, parsing.shape_for(spec.name, parsing.parse_shapes(context.options.input_shapes)))
    steps = _RECIPES.get(name) or _read_processor(*settings_files(name))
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
                images.append(_read_pixels(file, steps, layout.channels))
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
    """Tell the axes apart by their sizes, in the shape from --input_shapes or else in the declared one."""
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

    size = _Size(height, width) if isinstance(height, int) and isinstance(width, int) and height and width else None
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
