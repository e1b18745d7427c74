"""Cases about types and wiring: the values are tame, the graph is easy to break."""

import numpy as np
from onnx import TensorProto, helper

from tests.cases.kit import Case, Draw, Feed, build, case, data


@case
def resize_scales() -> Case:
    d = Draw()
    text = """g (float[1,3,10,10] x) => (float[1,4,13,13] y)
    <float[0] roi = {}, float[4] scales = {1, 1, 1.3001, 1.3001}> {
        [conv] h = Conv <pads = [1, 1, 1, 1]> (x, w)
        y = Resize <mode = "linear"> (h, roi, scales)
    }"""
    model = build(text, {"w": d.kernel(4, 3, 3, 3)}, opset=13)
    note = "The Resize scales stay FP32 and unrounded, so the output keeps its size."
    return Case(model, *data(lambda: {"x": d.normal(1, 3, 10, 10)}), note, ("conv",))


@case
def old_opset() -> Case:
    d = Draw()
    text = """g (float[1,3,6,6] x, float[4,3,3,3] w, float[4] scales) => (float[1,4,8,8] y) {
        [conv] h = Conv (x, w)
        clipped = Clip <min = 0.0, max = 6.0> (h)
        y = Upsample <mode = "nearest"> (clipped, scales)
    }"""
    weights = {"w": d.kernel(4, 3, 3, 3), "scales": np.array([1, 1, 2, 2], np.float32)}
    model = build(text, weights, opset=9, ir_version=3)
    note = "An opset 9, IR 3 model, which has to list its weights as inputs, still converts."
    return Case(model, *data(lambda: {"x": d.normal(1, 3, 6, 6)}), note, ("conv",))


@case
def existing_casts() -> Case:
    d = Draw()
    text = """g (float[4,16] x, int64[4,16] keep) => (float[4,16] y) {
        [dense] h = MatMul (x, w)
        gate = Cast <to = 1> (keep)
        same = Cast <to = 1> (h)
        gated = Mul (same, gate)
        like = CastLike (keep, gated)
        y = Add (gated, like)
    }"""
    feeds = data(lambda: {**d.rows(), "keep": d.integers(0, 2, 4, 16)})
    note = "Casts to float that the model already has agree with the types of their readers."
    return Case(build(text, {"w": d.matrix()}), *feeds, note)


@case
def cast_makes_output() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] first, float[4,16] second, float[4,16] copy,
                                    float[4,16] y) {
        [dense] h = MatMul (x, w)
        first = Cast <to = 1> (h)
        second = Cast <to = 1> (h)
        copy = Cast <to = 1> (x)
        y = Tanh (first)
    }"""
    note = "Outputs made by do-nothing Casts all survive, with their readers still attached."
    return Case(build(text, {"w": d.matrix()}), *data(d.rows), note)


@case
def float_range() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y)
    <float start = {0}, float stop = {2}, float step = {0.125}> {
        [dense] h = MatMul (x, w)
        ramp = Range (start, stop, step)
        scaled = Mul (h, step)
        y = Add (scaled, ramp)
    }"""
    note = "Range has no FP16 form here, so it stays FP32 though it shares a constant with Mul."
    return Case(build(text, {"w": d.matrix()}), *data(d.rows), note)


@case
def integer_arithmetic() -> Case:
    d = Draw()
    text = """g (float[4,16] x, int64[4] counts) => (float[4,16] y, int64[4] ends, int64[4,2] top)
    <int64 axis = {0}, int64 most = {100000}, int64[1] k = {2}> {
        [dense] y = MatMul (x, w)
        best, top = TopK (y, k)
        capped = Min (counts, most)
        ends = CumSum (capped, axis)
    }"""
    feeds = data(lambda: {**d.rows(), "counts": d.integers(3000, 200_000, 4)})
    note = "Integer inputs and outputs of Min, CumSum and TopK are never cast."
    return Case(build(text, {"w": d.matrix()}), *feeds, note, exact=("ends", "top"))


@case
def random_dtype() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y) <float zero = {0}> {
        [dense] h = MatMul (x, w)
        told = RandomNormalLike <dtype = 1> (h)
        inherited = RandomUniformLike (h)
        implied = RandomNormal <shape = [4, 16]> ()
        noise = Sum (told, inherited, implied)
        silent = Mul (noise, zero)
        y = Add (h, silent)
    }"""
    note = "Random operators get the right type whether dtype is given, inherited or implied."
    return Case(build(text, {"w": d.matrix()}), *data(d.rows), note)


@case
def constant_value_floats() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,3] y) {
        [dense] h = MatMul (x, w)
        gain = Constant <value_float = 0.5> ()
        bias = Constant <value_floats = [0.25, -1.0, 2.0]> ()
        scaled = Mul (h, gain)
        y = Add (scaled, bias)
    }"""
    note = "Constants written as value_float or value_floats are handled like tensor constants."
    return Case(build(text, {"w": d.matrix(16, 3)}), *data(d.rows), note)


@case
def large_constant_that_fits() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y) <float full_scale = {32768}> {
        unit = Div (x, full_scale)
        [dense] y = MatMul (unit, w)
    }"""
    note = "A constant of 32768 fits in FP16 and is not clamped to something smaller."
    return Case(build(text, {"w": d.matrix()}), *data(lambda: d.rows(6000)), note)


@case
def infinite_mask_constant() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y) {
        [dense] scores = MatMul (x, w)
        masked = Add (scores, causal)
        weights = Softmax (masked)
        [mix] y = MatMul (weights, x)
    }"""
    causal = np.triu(np.full((4, 4), -np.inf, np.float32), 1)
    model = build(text, {"w": d.matrix(16, 4), "causal": causal})
    note = "Minus infinity in a mask is harmless and does not stop the MatMuls converting."
    return Case(model, *data(d.rows), note, ("dense", "mix"))


@case
def initializer_listed_as_input() -> Case:
    d = Draw()
    text = """g (float[4,16] x, float[16,16] w, float[16] bias) => (float[4,16] y) {
        [dense] h = MatMul (x, w)
        y = Add (h, bias)
    }"""
    model = build(text, {"w": d.matrix(), "bias": d.normal(16)})
    note = "An input with a default value can still be left out or overridden in FP32."
    return Case(model, d.rows(), [d.rows(), {**d.rows(), "bias": d.normal(16)}], note)


@case
def unnamed_nodes() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y) <int64 axis = {1}, float low = {-1}> {
        [dense] h = MatMul (x, w)
        a = Max (h, low)
        b = Tanh (a)
        c = CumSum (b, axis)
        e = Sigmoid (c)
        y = Min (e, h)
    }"""
    note = "Nodes without names are told apart, and the Casts around them get distinct names."
    return Case(build(text, {"w": d.matrix()}, name_nodes=False), *data(d.rows), note)


@case
def names_already_taken() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y) {
        [dense] x_fp16 = MatMul (x, w)
        [graph_input_cast0] graph_input_cast_0 = Tanh (x_fp16)
        [x_cast_to_fp16] x_cast_to_fp16 = Add (graph_input_cast_0, x)
        w_fp16 = Sigmoid (x_cast_to_fp16)
        graph_output_cast_0 = Mul (w_fp16, x)
        y = Neg (graph_output_cast_0)
    }"""
    note = "New tensors and nodes avoid names that an earlier conversion may have left behind."
    return Case(build(text, {"w": d.matrix()}), *data(d.rows), note)


@case
def output_also_consumed() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] hidden, float[4,16] y) {
        [dense] hidden = MatMul (x, w)
        [head] y = MatMul (hidden, w)
    }"""
    note = "An output that also feeds a later node is FP32 outside and FP16 inside."
    return Case(build(text, {"w": d.matrix()}), *data(d.rows), note, ("dense", "head"))


@case
def input_is_output() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] x, float[4,16] y) {
        [dense] y = MatMul (x, w)
    }"""
    note = "An input that is also an output comes back untouched."
    return Case(build(text, {"w": d.matrix()}), *data(d.rows), note, exact=("x",))


@case
def initializer_is_output() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y, float[3,4] anchors) {
        [dense] y = MatMul (x, w)
    }"""
    model = build(text, {"w": d.matrix(), "anchors": d.normal(3, 4)})
    note = "An output that is an initializer, with no node behind it, keeps its FP32 values."
    return Case(model, *data(d.rows), note, exact=("anchors",))


@case
def empty_cache() -> Case:
    d = Draw()
    text = """g (float[1,1,16] x, float[1,P,16] past) => (float[1,Q,16] present) {
        [dense] h = MatMul (x, w)
        present = Concat <axis = 1> (past, h)
    }"""

    def feed(length: int) -> Feed:
        return {"x": d.normal(1, 1, 16), "past": d.normal(1, length, 16)}

    note = "A cache that is empty during calibration works both empty and filled afterwards."
    return Case(build(text, {"w": d.matrix()}), feed(0), [feed(0), feed(5)], note)


@case
def scalar_input() -> Case:
    d = Draw()
    text = """g (float[4,16] x, float speed) => (float[4,16] y) {
        [dense] h = MatMul (x, w)
        y = Div (h, speed)
    }"""
    feeds = data(lambda: {**d.rows(), "speed": d.uniform(0.5, 2)})
    note = "A rank 0 input, which has no batch axis, is accepted as calibration data."
    return Case(build(text, {"w": d.matrix()}), *feeds, note)


@case
def unrelated_leading_axes() -> Case:
    d = Draw()
    text = """g (float[N,16] x, float[M,16] keys) => (float[N,M] y) {
        [dense] h = MatMul (x, w)
        [match] y = Gemm <transB = 1> (h, keys)
    }"""

    def feed(queries: int, keys: int) -> Feed:
        return {"x": d.normal(queries, 16), "keys": d.normal(keys, 16)}

    note = "Dynamic first axes of different lengths are read as one feed, not as stacked samples."
    model = build(text, {"w": d.matrix()})
    return Case(model, feed(3, 7), [feed(3, 7), feed(5, 2)], note, ("dense", "match"))


@case
def stale_value_info() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y) {
        [dense] h = MatMul (x, w)
        y = Tanh (h)
    }"""
    model = build(text, {"w": d.matrix()})
    for name in ("h", "removed"):
        stale = helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 16])
        model.graph.value_info.append(stale)
    note = "Annotations left from an older batch size or a removed tensor do not stop conversion."
    return Case(model, *data(d.rows), note)


@case
def quantized_pairs() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y)
    <float x_scale = {0.03125}, float w_scale = {0.004}, int8 zero = {0}> {
        codes = QuantizeLinear (x, x_scale, zero)
        restored = DequantizeLinear (codes, x_scale, zero)
        w = DequantizeLinear (w_codes, w_scale, zero)
        h = MatMul (restored, w)
        active = Relu (h)
        [dense] y = MatMul (active, v)
    }"""
    weights = {"w_codes": d.integers(-127, 128, 16, 16).astype(np.int8), "v": d.matrix()}
    feeds = data(lambda: {"x": (d.integers(-100, 100, 4, 16) / 32).astype(np.float32)})
    note = "Opset 13 quantize and dequantize nodes stay valid while the float layer converts."
    return Case(build(text, weights, opset=13), *feeds, note)


@case
def contrib_operators() -> Case:
    d = Draw()
    text = """g (float[1,4,16] x) => (float[1,4,16] y) {
        [dense] h = MatMul (x, w)
        active = com.microsoft.BiasGelu (h, bias)
        normal = com.microsoft.SkipLayerNormalization (active, x, gain, bias)
        [head] y = MatMul (normal, w)
    }"""
    weights = {"w": d.matrix(), "bias": d.normal(16), "gain": d.uniform(0.5, 1.5, 16)}
    model = build(text, weights, domain="com.microsoft")
    note = "Layers after operators that ONNX shape inference does not know are still converted."
    return Case(model, *data(lambda: {"x": d.normal(1, 4, 16)}), note, ("dense", "head"))


@case
def classical_ml_operators() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y) {
        scaled = ai.onnx.ml.Scaler <offset = [0.5], scale = [2.0]> (x)
        [dense] h = MatMul (scaled, w)
        y = ai.onnx.ml.Normalizer <norm = "L2"> (h)
    }"""
    note = "Operators from ai.onnx.ml have no FP16 form and keep FP32 inputs and outputs."
    return Case(build(text, {"w": d.matrix()}, domain="ai.onnx.ml"), *data(d.rows), note)


@case
def float64_island() -> Case:
    d = Draw()
    text = """g (float[4,16] x, double[4,1] clock) => (float[4,16] y, double[4,1] elapsed)
    <double origin = {1700000000}> {
        [dense] h = MatMul (x, w)
        elapsed = Sub (clock, origin)
        seconds = Cast <to = 1> (elapsed)
        y = Mul (h, seconds)
    }"""
    feeds = data(lambda: {**d.rows(), "clock": 1.7e9 + d.rng.uniform(1, 9, (4, 1))})
    note = "Arithmetic that the author put in float64 stays in float64."
    return Case(build(text, {"w": d.matrix()}), *feeds, note, exact=("elapsed",))


@case
def already_partly_half() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y) {
        narrow = Cast <to = 10> (x)
        h = MatMul (narrow, half)
        wide = Cast <to = 1> (h)
        [dense] y = MatMul (wide, w)
    }"""
    model = build(text, {"half": d.matrix().astype(np.float16), "w": d.matrix()})
    note = "A model with one layer already in FP16 has the rest converted."
    return Case(model, *data(d.rows), note)
