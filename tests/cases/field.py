"""Cases of faults that people meet in the field."""

import numpy as np

from tests.cases.kit import Case, Draw, Feed, build, case

F = np.float32


def stacked(feeds: list[Feed]) -> Feed:
    """Feeds of batch size 1 as one calibration file."""
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


@case
def mish_spelled_out() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y, float[4,1] uncertainty) <float one = {1}> {
        [dense] h = MatMul (x, w)
        e = Exp (h)
        e1 = Add (e, one)
        soft = Log (e1)
        gate = Tanh (soft)
        mish = Mul (h, gate)
        [head] y = MatMul (mish, v)
        [side] uncertainty = MatMul (soft, u)
    }"""
    model = build(text, {"w": d.matrix(), "v": d.matrix(), "u": np.abs(d.matrix(16, 1))})
    note = "log(1 + exp(x)) meets x = 13 where calibration reached about 6."
    calibration = {"x": d.normal(64, 16, scale=1.6)}
    return Case(model, calibration, [d.rows(1.6), d.rows(5.5), d.rows(5.5)], note, ("dense", "head", "side"))


@case
def image_decoder_with_large_stream() -> Case:
    d = Draw()

    def norm(source: str, target: str) -> str:
        return f"""{target}_shape = Shape ({source})
        {target}_groups = Reshape ({source}, groups)
        {target}_unit = InstanceNormalization <epsilon = 1e-6> ({target}_groups, ones, zeros)
        {target}_back = Reshape ({target}_unit, {target}_shape)
        {target}_scaled = Mul ({target}_back, gamma)
        {target}_gate = Sigmoid ({target}_scaled)
        {target} = Mul ({target}_scaled, {target}_gate)"""

    text = f"""g (float[1,4,12,12] latent) => (float[1,3,24,24] image)
    <int64[3] groups = {{0,4,-1}}, float[4] twice = {{1,1,2,2}}, float one = {{1}}> {{
        [stem] s0 = Conv <pads = [1,1,1,1]> (latent, k0)
        {norm("s0", "n0")}
        [block1] b1 = Conv <pads = [1,1,1,1]> (n0, k1, bias1)
        sum1 = Add (s0, b1)
        s1 = Div (sum1, one)
        big = Resize <mode = "nearest"> (s1, , twice)
        [up] s2 = Conv <pads = [1,1,1,1]> (big, k2, bias2)
        {norm("s2", "n2")}
        [block2] b2 = Conv <pads = [1,1,1,1]> (n2, k3)
        [shortcut] c2 = Conv (s2, k4)
        s3 = Add (c2, b2)
        {norm("s3", "n3")}
        [head] image = Conv <pads = [1,1,1,1]> (n3, k5)
    }}"""
    weights = {
        "k0": d.kernel(16, 4, 3, 3) * 30,
        "k1": d.kernel(16, 16, 3, 3) * 900,
        "k2": d.kernel(16, 16, 3, 3) * 60,
        "k3": d.kernel(16, 16, 3, 3) * 3000,
        "k4": d.kernel(16, 16, 1, 1) * 2,
        "k5": d.kernel(3, 16, 3, 3),
        "bias1": d.normal(16),
        "bias2": d.normal(16),
        "gamma": d.uniform(0.5, 1.5, 16, 1, 1),
        "ones": np.ones(4, F),
        "zeros": np.zeros(4, F),
    }

    def feed() -> Feed:
        return {"latent": d.normal(1, 4, 12, 12)}

    note = "A VAE's stream passes 65504 between group norms spelled as InstanceNormalization; a power of two fixes it."
    low = ("stem", "block1", "up", "block2", "shortcut", "head")
    return Case(build(text, weights), stacked([feed() for _ in range(8)]), [feed(), feed()], note, low)


@case
def class_index_as_float() -> Case:
    d, classes = Draw(), 4585
    text = """g (float[1,8,16] x) => (float[1,8,1] labels, float[1,8,5] detections) {
        [dense] h = MatMul (x, w)
        [classify] logits = MatMul (h, prototypes)
        [regress] boxes = MatMul (h, wb)
        index = ArgMax <axis = -1> (logits)
        labels = Cast <to = 1> (index)
        detections = Concat <axis = -1> (boxes, labels)
    }"""
    table = d.normal(classes, 16)
    table /= np.linalg.norm(table, axis=1, keepdims=True)
    rotation = np.linalg.qr(d.normal(16, 16))[0].astype(F)

    def feed() -> Feed:
        return {"x": (table[d.integers(0, classes, 1, 8)] * 8 + d.normal(1, 8, 16, scale=0.05)) @ rotation.T}

    note = "Class numbers above 2048 leave in a float output, and FP16 moves them to a neighbouring class."
    model = build(text, {"w": rotation, "prototypes": table.T.copy(), "wb": d.matrix(16, 4, gain=100)})
    calibration = stacked([feed() for _ in range(16)])
    return Case(model, calibration, [feed(), feed()], note, ("dense", "classify"), exact=("labels",))


@case
def heads_share_a_dimension_name() -> Case:
    d = Draw()

    def head(i: int) -> str:
        return f"""[dense{i}] h{i} = Conv <pads = [1,1,1,1], strides = [2,2]> (f{i}, k{i})
        f{i + 1} = Relu (h{i})
        [box{i}] b{i} = Conv (f{i + 1}, kb{i})
        moved{i} = Transpose <perm = [0,2,3,1]> (b{i})
        flat{i} = Reshape (moved{i}, rows)
        sizes{i} = Exp (flat{i})
        """

    outputs = ", ".join(f"float[batch,anchors,2] sizes{i}" for i in range(3))
    text = f"g (float[batch,8,height,width] f0) => ({outputs}) <int64[3] rows = {{0,-1,2}}> {{ {''.join(map(head, range(3)))} }}"
    weights = {f"k{i}": d.kernel(8, 8, 3, 3) * F(1.4) for i in range(3)} | {
        f"kb{i}": d.kernel(2, 8, 1, 1) * F(0.5) for i in range(3)
    }
    note = "Three heads of different sizes give their anchor axis one name, as a real face detector does."
    calibration = {"f0": d.normal(8, 8, 32, 32)}
    return Case(
        build(text, weights), calibration, [{"f0": d.normal(1, 8, 32, 32)}], note, ("dense0", "dense1", "dense2")
    )


@case
def one_sample_has_nothing_to_detect() -> Case:
    d = Draw()
    text = """g (float[1,4,16,16] image) => (float[1,1,16,16] heat) {
        [dense] h0 = Conv <pads = [1,1,1,1]> (image, k1)
        h = Relu (h0)
        [head] logits = Conv <pads = [1,1,1,1]> (h, k2, bias)
        heat = Sigmoid (logits)
    }"""
    weights = {"k1": d.kernel(8, 4, 3, 3), "k2": np.abs(d.kernel(1, 8, 3, 3)), "bias": np.array([-17], F)}

    def feed(objects: bool) -> Feed:
        image = d.normal(1, 4, 16, 16, scale=0.3)
        image[..., 4:12, 4:12] *= 30 if objects else 1
        return {"image": image}

    note = "One calibration image is empty, so its heat map is 1e-7 throughout; that must not cost the model its FP16."
    calibration = stacked([feed(i != 3) for i in range(8)])
    return Case(build(text, weights), calibration, [feed(True), feed(True)], note, ("dense", "head"))


@case
def linear_attention_more_tokens() -> Case:
    d = Draw()
    text = """g (float[1,tokens,16] x) => (float[1,tokens,16] y)
    <int64[6] one_more = {0,0,0,0,0,1}, float one = {1}, float tiny = {1e-15},
     int64[1] at0 = {0}, int64[1] at16 = {16}, int64[1] at17 = {17}, int64[1] last = {-1}> {
        [query] q0 = MatMul (x, wq)
        [key] k0 = MatMul (x, wk)
        [value] v0 = MatMul (x, wv)
        q = Relu (q0)
        k = Relu (k0)
        v = Pad (v0, one_more, one)
        kt = Transpose <perm = [0,2,1]> (k)
        [summary] kv = MatMul (kt, v)
        [read] both = MatMul (q, kv)
        top = Slice (both, at0, at16, last)
        bottom = Slice (both, at16, at17, last)
        guarded = Add (bottom, tiny)
        mixed = Div (top, guarded)
        [head] y = MatMul (mixed, wo)
    }"""
    model = build(text, {name: d.matrix() for name in ("wq", "wk", "wv", "wo")})

    def feed(side: int) -> Feed:
        return {"x": d.normal(1, side * side, 16) + d.normal(1, 1, 16, scale=0.5)}

    note = "A MatMul that sums over a free token axis, calibrated at 256 px (stride 8) and run at 1024 px."
    calibration = stacked([feed(32) for _ in range(8)])
    return Case(model, calibration, [feed(32), feed(128)], note, ("query", "key", "value", "head"))


@case
def linear_attention_just_under_the_limit() -> Case:
    larger = linear_attention_more_tokens()
    calibration, *evaluation = ({"x": feed["x"] * F(0.85)} for feed in (larger.calibration, *larger.evaluation))
    return Case(larger.model, calibration, evaluation, larger.note, larger.must_be_low)


@case
def overlap_of_large_boxes() -> Case:
    d = Draw()
    text = """g (float[1,12,16] x, float[1,12,4] proposals) => (float[1,12,12] overlap, float[1,12,4] boxes)
    <int64[1] a0 = {0}, int64[1] a1 = {1}, int64[1] a2 = {2}, int64[1] a4 = {4}, int64[1] last = {-1}> {
        [dense] shift = MatMul (x, w)
        boxes = Add (proposals, shift)
        low = Slice (boxes, a0, a2, last)
        high = Slice (boxes, a2, a4, last)
        size = Sub (high, low)
        width, height = Split <axis = -1, num_outputs = 2> (size)
        area = Mul (width, height)
        low_a = Unsqueeze (low, a2)
        low_b = Unsqueeze (low, a1)
        high_a = Unsqueeze (high, a2)
        high_b = Unsqueeze (high, a1)
        start = Max (low_a, low_b)
        end = Min (high_a, high_b)
        gap = Sub (end, start)
        common = Relu (gap)
        cw, ch = Split <axis = -1, num_outputs = 2> (common)
        shared4 = Mul (cw, ch)
        shared = Squeeze (shared4, last)
        area_t = Transpose <perm = [0,2,1]> (area)
        total = Add (area, area_t)
        union = Sub (total, shared)
        overlap = Div (shared, union)
    }"""

    def feed(least: float, most: float) -> Feed:
        corner = d.uniform(100, 180, 1, 12, 2)
        return {
            "x": d.normal(1, 12, 16),
            "proposals": np.concatenate([corner, corner + d.uniform(least, most, 1, 12, 2)], -1),
        }

    note = "Calibration saw objects up to 80 px; one close to the camera is 300 px, and its area is beyond FP16."
    calibration = stacked([feed(30, 80) for _ in range(16)])
    return Case(build(text, {"w": d.matrix(16, 4)}), calibration, [feed(30, 80), feed(60, 300)], note)


def forecaster(d: Draw):
    text = """g (float[1,64] series) => (float[1,16] forecast, float[1,16] embedding)
    <int64[1] last = {-1}, float epsilon = {1e-5}> {
        level = ReduceMean (series, last)
        centred = Sub (series, level)
        square = Mul (centred, centred)
        variance = ReduceMean (square, last)
        padded = Add (variance, epsilon)
        spread = Sqrt (padded)
        scaled = Div (centred, spread)
        [dense] h = MatMul (scaled, w)
        embedding = Tanh (h)
        [head] z = MatMul (embedding, v)
        stretched = Mul (z, spread)
        forecast = Add (stretched, level)
    }"""

    def feed(level: float, swing: float) -> Feed:
        return {"series": (level + swing * (np.sin(np.arange(64) / 3) + d.normal(1, 64, scale=0.3))).astype(F)}

    calibration = stacked([feed(level, level / 4) for level in (2, 10, 25, 60, 150, 400, 900, 1500)])
    return build(text, {"w": d.matrix(64, 16), "v": d.matrix()}), calibration, feed


@case
def series_with_a_large_level() -> Case:
    model, calibration, feed = forecaster(Draw())
    note = "A model that normalises each series itself takes air pressure (1013 +- 3), inside the calibrated range."
    return Case(model, calibration, [feed(40, 10), feed(1013, 3)], note, ("dense", "head"))


@case
def difference_of_running_decay() -> Case:
    d = Draw()
    text = """g (float[1,T,16] x) => (float[1,T,16] y) <int64 time = {1}, float rate = {-4}, float zero = {0}> {
        [step] s0 = MatMul (x, ws)
        dt = Softplus (s0)
        decay = Mul (dt, rate)
        total = CumSum (decay, time)
        total_t = Transpose <perm = [0,2,1]> (total)
        span = Sub (total, total_t)
        capped = Min (span, zero)
        factor = Exp (capped)
        causal = Trilu <upper = 0> (factor)
        [dense] u = MatMul (x, w)
        [mix] h = MatMul (causal, u)
        [head] y = MatMul (h, v)
    }"""
    ws = d.matrix(16, 1)
    ws[0] = -1.5  # channel 0 of x is a constant 1, and so a bias

    def feed(length: int) -> Feed:
        x = d.normal(1, length, 16)
        x[..., 0] = 1
        return {"x": x}

    note = "A state-space layer subtracts running totals: calibrated on 32 tokens, run on 1024."
    model = build(text, {"ws": ws, "w": d.matrix(), "v": d.matrix()})
    return Case(model, stacked([feed(32) for _ in range(16)]), [feed(32), feed(1024)], note, ("dense", "mix", "head"))


@case
def snake_activation_is_no_angle() -> Case:
    d = Draw()
    text = """g (float[1,16,T] x) => (float[1,16,T] y) <float two = {2}, float epsilon = {1e-5}> {
        [dense] h = Conv <pads = [1,1]> (x, k1)
        mean = ReduceMean <axes = [-1]> (h)
        centred = Sub (h, mean)
        square = Mul (centred, centred)
        variance = ReduceMean <axes = [-1]> (square)
        padded = Add (variance, epsilon)
        root = Sqrt (padded)
        normal = Div (centred, root)
        styled = Mul (normal, gain)
        turned = Mul (styled, alpha)
        wave = Sin (turned)
        bump = Pow (wave, two)
        snake = Add (styled, bump)
        [head] y = Conv <pads = [1,1]> (snake, k2)
    }"""
    weights = {
        "k1": d.kernel(16, 16, 3),
        "k2": d.kernel(16, 16, 3),
        "gain": d.uniform(0.5, 1.5, 16, 1),
        "alpha": d.uniform(0.5, 2, 16, 1),
    }
    note = "A vocoder takes the Sin of a normalised activation, which is small, so the Convs around it can be FP16."
    evaluation = [{"x": d.normal(1, 16, length)} for length in (200, 900)]
    return Case(build(text, weights, opset=17), {"x": d.normal(8, 16, 200)}, evaluation, note, ("dense", "head"))
