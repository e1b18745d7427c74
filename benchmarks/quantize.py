"""Runs ModelOpt's ``quantize``, with its own ``convert_to_f16`` or with autocast's. It needs ModelOpt's environment.

python -m benchmarks.quantize MODEL SAMPLES OUTPUT int8|fp8 fp16|bf16 ModelOpt|autocast
"""

from __future__ import annotations

import shutil
import sys

import numpy as np

_SAMPLES = 8


def main(model: str, samples: str, output: str, mode: str, precision: str, converter: str) -> None:
    from modelopt.onnx.quantization import precision_utils, quantize

    if converter == "autocast":
        import autocast

        precision_utils.convert_to_f16 = autocast.convert_to_f16
    data = {name: array[:_SAMPLES] for name, array in np.load(samples).items()}
    shapes = ",".join(f"{name}:{'x'.join(map(str, (1, *array.shape[1:])))}" for name, array in data.items())
    quantize(
        shutil.copy(model, f"{output}.source.onnx"),  # it rewrites the file that it is given
        quantize_mode=mode,
        calibration_data=data,
        calibration_method="max",
        calibration_shapes=shapes,
        calibration_eps=["cpu"],
        output_path=output,
        high_precision_dtype=precision,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
