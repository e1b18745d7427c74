"""What Hugging Face's image processors do where their files say nothing, as of transformers 5."""

from __future__ import annotations

import re
from typing import Any

_BILINEAR, _BICUBIC = {"resample": 2}, {"resample": 3}


def _normalising(mean: list[float], deviation: list[float]) -> dict[str, Any]:
    return {"do_normalize": True, "image_mean": mean, "image_std": deviation}


def _cropping(side: int) -> dict[str, Any]:
    return {"do_center_crop": True, "crop_size": side}


_HALVES = _normalising([0.5], [0.5])
_IMAGENET = _normalising([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
_OPENAI = _normalising([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711])

_DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {"size": 224, "crop_size": 224, "do_center_crop": False} | _BICUBIC | _HALVES,
    "Bit": {"size": 224} | _cropping(224) | _BICUBIC | _OPENAI,
    "Blip": {"size": 384, "do_center_crop": False} | _BICUBIC | _OPENAI,
    "CLIP": {"size": 224} | _cropping(224) | _BICUBIC | _OPENAI,
    "ConvNext": {"size": 384, "crop_pct": 0.875, "do_center_crop": False} | _BICUBIC | _HALVES,
    "DeiT": {"size": 256} | _cropping(224) | _BICUBIC | _HALVES,
    "Detr": {"size": 800, "max_size": 1333, "do_center_crop": False} | _BILINEAR | _IMAGENET,
    "MobileNetV1": {"size": 256} | _cropping(224) | _BILINEAR | _HALVES,
    "MobileNetV2": {"size": 256} | _cropping(224) | _BILINEAR | _HALVES,
    "MobileViT": {"size": 224, "do_flip_channel_order": True, "do_normalize": False} | _cropping(256) | _BICUBIC,
    "Siglip": {"size": 224, "do_center_crop": False} | _BICUBIC | _HALVES,
    "ViT": {"size": 224, "do_center_crop": False} | _BILINEAR | _HALVES,
}


def defaults_of(processor: str) -> dict[str, Any] | None:
    """``None`` for a class that autocast was never compared with."""
    return _DEFAULTS.get(re.sub("(ImageProcessor|FeatureExtractor).*", "", processor))
