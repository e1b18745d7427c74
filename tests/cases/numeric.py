"""Cases about values, where rounding every tensor to FP16 changes the result."""

import numpy as np
import onnx

from tests.cases.kit import Case, Draw, Feed, build, case, data

FREQUENCIES = (10_000.0 ** -(np.arange(16) / 16)).astype(np.float32)


def rms_norm_model(d: Draw, rows: int = 4) -> onnx.ModelProto:
    """A spelled-out RMS normalisation between two MatMuls."""
    text = f"""g (float[{rows},16] x) => (float[{rows},16] y)
    <float two = {{2}}, float epsilon = {{1e-12}}, int64[1] last = {{-1}}> {{
        [dense] h = MatMul (x, w)
        square = Pow (h, two)
        mean = ReduceMean (square, last)
        padded = Add (mean, epsilon)
        root = Sqrt (padded)
        normal = Div (h, root)
        [head] y = MatMul (normal, v)
    }}"""
    return build(text, {"w": d.matrix(), "v": d.matrix()})


@case
def mask_times_lowest_float() -> Case:
    d = Draw()
    text = """g (float[4,16] x, float[1,4] mask) => (float[4,16] y)
    <float one = {1}, float lowest = {-3.4028234e38}> {
        [dense] scores = MatMul (x, w)
        hidden = Sub (one, mask)
        penalty = Mul (hidden, lowest)
        masked = Add (scores, penalty)
        weights = Softmax (masked)
        [mix] y = MatMul (weights, x)
    }"""

    def feed(*mask: int) -> Feed:
        return {**d.rows(), "mask": np.array([mask], np.float32)}

    model = build(text, {"w": d.matrix(16, 4)})
    note = "Zero times the mask constant stays zero, and padding works though calibration had none."
    evaluation = [feed(1, 1, 1, 1), feed(1, 1, 0, 0)]
    return Case(model, feed(1, 1, 1, 1), evaluation, note, ("dense", "mix"))


@case
def fully_masked_row() -> Case:
    d = Draw()
    text = """g (float[4,16] x, bool[4,4] mask) => (float[4,16] y)
    <float zero = {0}, float lowest = {-3.4028234e38}> {
        [dense] scores = MatMul (x, w)
        penalty = Where (mask, zero, lowest)
        masked = Add (scores, penalty)
        weights = Softmax (masked)
        [mix] y = MatMul (weights, x)
    }"""
    mask = np.tril(np.ones((4, 4), bool))
    mask[:, 0] = False
    model = build(text, {"w": d.matrix(16, 4, gain=3)})
    note = "A left-padded row that sees no token gets even weights, as in FP32, and not NaN."
    calibration, evaluation = data(lambda: {**d.rows(), "mask": mask})
    return Case(model, calibration, [calibration, *evaluation], note, ("dense", "mix"))


@case
def epsilon_guards_zero_row() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y) <float epsilon = {1e-12}, int64[1] last = {-1}> {
        [dense] h = MatMul (x, w)
        length = ReduceL2 (h, last)
        guarded = Clip (length, epsilon)
        y = Div (h, guarded)
    }"""
    padded = d.rows()
    padded["x"][-1] = 0
    note = "A 1e-12 guard still prevents 0/0 on an all-zero row that calibration never showed."
    return Case(build(text, {"w": d.matrix()}), d.rows(), [d.rows(), padded], note)


@case
def rms_norm_overflow() -> Case:
    d = Draw()
    model = rms_norm_model(d)
    note = "Activations of a few hundred fit FP16 but their squares do not, so those stay FP32."
    return Case(model, *data(lambda: d.rows(160)), note, ("dense", "head"))


@case
def rms_norm_underflow() -> Case:
    d = Draw()
    model = rms_norm_model(d)
    note = "Activations near 2e-4 have squares too small for FP16, so those stay FP32."
    return Case(model, *data(lambda: d.rows(2e-4)), note, ("head",))


@case
def loud_sample_comes_last() -> Case:
    d = Draw()
    model = rms_norm_model(d, rows=1)
    stacked = np.concatenate([d.normal(11, 16), d.normal(1, 16, scale=300)])
    evaluation = [{"x": d.normal(1, 16)}, {"x": d.normal(1, 16, scale=300)}]
    note = "All twelve stacked samples are used, so the overflow in the last one is noticed."
    return Case(model, {"x": stacked}, evaluation, note, ("head",))


@case
def variance_by_subtraction() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y) <float offset = {18}, int64[1] last = {-1}> {
        [dense] h = MatMul (x, w)
        raised = Add (h, offset)
        square = Mul (raised, raised)
        mean_square = ReduceMean (square, last)
        mean = ReduceMean (raised, last)
        square_mean = Mul (mean, mean)
        variance = Sub (mean_square, square_mean)
        root = Sqrt (variance)
        centred = Sub (raised, mean)
        y = Div (centred, root)
    }"""
    note = "A variance taken as the difference of two near-equal means is computed in FP32."
    return Case(build(text, {"w": d.matrix()}), *data(lambda: d.rows(0.5)), note)


@case
def long_sum_overflow() -> Case:
    d = Draw()
    text = """g (float[1,T,4] x) => (float[1,8] y) <int64[1] time = {1}> {
        [dense] h = MatMul (x, w)
        active = Relu (h)
        total = ReduceSum <keepdims = 0> (active, time)
        y = LpNormalization (total)
    }"""
    feeds = data(lambda: {"x": d.normal(1, 4096, 4, scale=60)})
    note = "A sum over thousands of modest values passes 65504 and stays FP32 until normalised."
    return Case(build(text, {"w": d.matrix(4, 8)}), *feeds, note)


@case
def residual_stream_overflow() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y) {
        [dense] h = MatMul (x, w)
        active = Relu (h)
        update = MatMul (active, down)
        stream = Add (update, x)
        normal = LayerNormalization (stream, gain)
        [head] y = MatMul (normal, v)
    }"""
    weights = {"w": d.matrix(gain=100), "down": d.matrix(gain=1000), "v": d.matrix()}
    model = build(text, {**weights, "gain": d.uniform(0.5, 1.5, 16)})
    note = "A MatMul whose inputs fit but whose result does not stays FP32 up to the next norm."
    return Case(model, *data(d.rows), note, ("dense", "head"))


@case
def weight_shared_across_precisions() -> Case:
    d = Draw()
    text = """g (float[4,16] x, float[4,16] huge) => (float[4,16] y, float[4,16] z) {
        [dense] y = MatMul (x, w)
        z = MatMul (huge, w)
    }"""
    feeds = data(lambda: {**d.rows(), "huge": d.normal(4, 16, scale=1e6)})
    note = "One weight serves both an FP16 MatMul and a MatMul that has to stay FP32."
    return Case(build(text, {"w": d.matrix()}), *feeds, note)


@case
def tiny_weights() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y) {
        faint = MatMul (x, tiny)
        unit = LpNormalization (faint)
        [dense] y = MatMul (unit, w)
    }"""
    model = build(text, {"tiny": d.normal(16, 16, scale=1e-7), "w": d.matrix()})
    note = "A layer whose weights are all near 1e-7, where FP16 has almost no digits, stays FP32."
    return Case(model, *data(lambda: d.rows(100)), note)


@case
def shape_arithmetic_in_float() -> Case:
    d = Draw()
    text = """g (float[1,2,T] x) => (float[1,2,U] y, int64[1] length)
    <float factor = {1.5}, int64[2] leading = {1, 2}> {
        [conv] h = Conv <pads = [1, 1]> (x, w)
        frames = Shape <start = 2> (h)
        real = Cast <to = 1> (frames)
        stretched = Mul (real, factor)
        whole = Floor (stretched)
        length = Cast <to = 7> (whole)
        sizes = Concat <axis = 0> (leading, length)
        y = Resize <mode = "linear"> (h, "", "", sizes)
    }"""

    def feed(frames: int) -> Feed:
        return {"x": d.normal(1, 2, frames)}

    model = build(text, {"w": d.kernel(2, 2, 3)})
    note = "Sizes worked out in float stay exact above 2048, though calibration was short."
    return Case(model, feed(200), [feed(200), feed(3001)], note, ("conv",), ("length",))


@case
def floor_picks_a_bucket() -> Case:
    d = Draw()
    text = """g (float[64] pitch) => (float[64,16] y, int64[64] bucket) <float steps = {100}> {
        scaled = Mul (pitch, steps)
        whole = Floor (scaled)
        bucket = Cast <to = 7> (whole)
        embedded = Gather (table, bucket)
        [dense] y = MatMul (embedded, w)
    }"""
    model = build(text, {"table": d.normal(401, 16), "w": d.matrix()})
    note = "A float that is floored into a table index stays FP32 although it is small."
    return Case(model, *data(lambda: {"pitch": d.uniform(0, 4, 64)}), note, exact=("bucket",))


@case
def rotary_positions() -> Case:
    d = Draw()
    text = """g (float[4,16] x, int64[4,1] positions) => (float[4,16] y) {
        [dense] h = MatMul (x, w)
        real = Cast <to = 1> (positions)
        angles = Mul (real, frequencies)
        cosine = Cos (angles)
        sine = Sin (angles)
        first, second = Split <axis = 1, num_outputs = 2> (h)
        negated = Neg (second)
        turned = Concat <axis = 1> (negated, first)
        along = Mul (h, cosine)
        across = Mul (turned, sine)
        y = Add (along, across)
    }"""

    def feed(start: int) -> Feed:
        return {**d.rows(), "positions": np.arange(start, start + 4, dtype=np.int64)[:, None]}

    model = build(text, {"w": d.matrix(), "frequencies": np.tile(FREQUENCIES[::2], 2)})
    note = "Position angles stay FP32 up to Sin and Cos, though calibration saw only early tokens."
    return Case(model, feed(0), [feed(0), feed(5001)], note)


@case
def grid_sample_coordinates() -> Case:
    d = Draw()
    text = """g (float[1,2,2,1024] x, float[1,4,16,2] grid) => (float[1,2,4,16] y) {
        [conv] h = Conv (x, w)
        y = GridSample (h, grid)
    }"""
    feeds = data(lambda: {"x": d.normal(1, 2, 2, 1024), "grid": d.uniform(-1, 1, 1, 4, 16, 2)})
    note = "Sampling coordinates for a wide image stay FP32 although they lie between -1 and 1."
    return Case(build(text, {"w": d.kernel(2, 2, 1, 1)}), *feeds, note, ("conv",))


@case
def detector_keeps_some_boxes() -> Case:
    d = Draw()
    text = """g (float[N,16] x) => (float[K,16] y)
    <float threshold = {0.5}, int64 first = {0}> {
        [dense] h = MatMul (x, w)
        logit = Gather <axis = 1> (h, first)
        score = Sigmoid (logit)
        keep = Greater (score, threshold)
        found = NonZero (keep)
        rows = Gather (found, first)
        boxes = Gather (h, rows)
        y = Tanh (boxes)
    }"""
    w, rows = d.matrix(), d.normal(200, 16)
    logits = rows @ w[:, 0]
    evaluation = [{"x": rows[np.abs(logits) > 0.05]}, {"x": rows[logits < -0.05]}]
    note = "Near ties at a threshold do not send the backbone to FP32, and finding no box works."
    return Case(build(text, {"w": w}), {"x": d.normal(40_000, 16)}, evaluation, note)
