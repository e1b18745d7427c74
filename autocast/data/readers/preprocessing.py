"""How an image becomes a model's input: the named recipes, and Hugging Face's ``preprocessor_config.json``."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from autocast.base import stored
from autocast.base.errors import UsageError
from autocast.base.log import warn
from autocast.data.readers.processors import defaults_of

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
