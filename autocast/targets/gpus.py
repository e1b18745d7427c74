"""The GPUs that ``--gpu`` can name, with the rates and the arithmetic of each.

The rates are the dense peaks of NVIDIA's data sheets. A tensor core that sums in FP16 rounds its running sum after
every 8 terms on Turing, Ampere and Ada, and after every 16 from Hopper on.
"""

from __future__ import annotations

from typing import NamedTuple


class Gpu(NamedTuple):
    title: str
    gigabytes_per_second: float
    fp32_teraflops: float  # without tensor cores
    tf32_teraflops: float | None  # None for a GPU that has neither TF32 nor BF16
    fp16_teraflops: float  # with FP32 sums
    is_geforce: bool = False  # a GeForce is faster with FP16 sums than with FP32 sums
    terms_per_rounding: int = 8


GPUS = {
    "t4": Gpu("T4", 320, 8.1, None, 65),
    "l4": Gpu("L4", 300, 30.3, 60, 121),
    "a100": Gpu("A100", 2039, 19.5, 156, 312),
    "h100": Gpu("H100", 3350, 67, 495, 989, terms_per_rounding=16),
    "rtx3060": Gpu("GeForce RTX 3060", 360, 12.7, 12.7, 25.5, is_geforce=True),
    "rtx3090": Gpu("GeForce RTX 3090", 936, 35.6, 35.6, 71, is_geforce=True),
    "rtx4090": Gpu("GeForce RTX 4090", 1008, 82.6, 82.6, 165.2, is_geforce=True),
}

# This GPU has TF32 and rounds every 8 terms, so its arithmetic is also the least accurate in the table.
DEFAULT_GPU = "rtx4090"
