"""Trains the sample model and writes its calibration data. Needs scikit-learn, which autocast does not.

    python calib_samples/make_samples.py

The model reads 8x8 handwritten digits as raw scanner counts. Its first step, an RMS normalisation,
squares those counts, and the squares lie far beyond FP16's largest value.
"""

from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

FOLDER = Path(__file__).parent
COUNTS_PER_LEVEL = 255  # the data set's 17 grey levels, as a 12-bit scanner would give them
CALIBRATION_SAMPLES = 200
GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
digits (float[1,1,8,8] image) => (float[1,10] probabilities) <float two = {2}, float epsilon = {1e-6}> {
    [flatten] pixels = Flatten (image)
    [norm_square] squares = Pow (pixels, two)
    [norm_mean] mean = ReduceMean <axes = [1]> (squares)
    [norm_guard] guarded = Add (mean, epsilon)
    [norm_root] rms = Sqrt (guarded)
    [norm_divide] normal = Div (pixels, rms)
    [dense_0] hidden_0 = Gemm (normal, weight_0, bias_0)
    [relu_0] active_0 = Relu (hidden_0)
    [dense_1] hidden_1 = Gemm (active_0, weight_1, bias_1)
    [relu_1] active_1 = Relu (hidden_1)
    [dense_2] logits = Gemm (active_1, weight_2, bias_2)
    [softmax] probabilities = Softmax (logits)
}
"""


def normalised(pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    return pixels / np.sqrt((pixels**2).mean(axis=1, keepdims=True))


def main() -> None:
    digits = load_digits()
    pixels = (digits.data * COUNTS_PER_LEVEL).astype(np.float32)
    train, held_out, train_labels, labels = train_test_split(
        pixels, digits.target, test_size=CALIBRATION_SAMPLES, random_state=0
    )
    net = MLPClassifier((64, 32), alpha=0.01, max_iter=500, random_state=0).fit(normalised(train), train_labels)
    model = onnx.parser.parse_model(GRAPH)
    for layer, (weight, bias) in enumerate(zip(net.coefs_, net.intercepts_, strict=True)):
        for name, values in ((f"weight_{layer}", weight), (f"bias_{layer}", bias)):
            model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, FOLDER / "digits.onnx")
    np.savez_compressed(FOLDER / "digits.npz", image=held_out.reshape(-1, 1, 8, 8))
    print(f"Accuracy on the calibration samples: {net.score(normalised(held_out), labels):.1%}")


if __name__ == "__main__":
    main()
