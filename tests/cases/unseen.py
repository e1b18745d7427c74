"""Small models of faults from public reports, most of which show only on inputs that calibration never saw.

Each holds when just its labelled nodes are 16-bit.
"""

import numpy as np

from tests.cases.field import stacked
from tests.cases.kit import Case, Draw, Feed, build, case

F = np.float32


@case
def best_of_confident_scores() -> Case:
    d = Draw()
    text = """g (float[1,8,16] x) => (float[1,8,1] scores, int64[1,1,1] best) {
        [dense] logits = MatMul (x, w)
        scores = Sigmoid (logits)
        best = ArgMax <axis = 1> (scores)
    }"""
    w = d.matrix(16, 1)

    def feed(least: float) -> Feed:
        logits = d.rng.permutation(least + np.arange(8) * 0.5).astype(F)
        return {"x": (logits[None, :, None] * w.T / (w**2).sum()).astype(F)}

    note = "A reranker meets eight good documents, whose probabilities all round to 1."
    return Case(build(text, {"w": w}), stacked([feed(-3) for _ in range(16)]), [feed(-3), feed(8.5), feed(8.5)], note)


@case
def distance_of_near_duplicates() -> Case:
    d = Draw()
    text = """g (float[1,4,64] queries, float[1,4,64] gallery) => (float[1,4] nearest)
    <int64[1] last = {-1}, float two = {2}, float zero = {0}> {
        [dense] a = MatMul (queries, w)
        [second] b = MatMul (gallery, w)
        bt = Transpose <perm = [0,2,1]> (b)
        aa = ReduceSumSquare (a, last)
        bb0 = ReduceSumSquare (b, last)
        bb = Transpose <perm = [0,2,1]> (bb0)
        ab = MatMul (a, bt)
        twice = Mul (ab, two)
        both = Add (aa, bb)
        squared = Sub (both, twice)
        safe = Max (squared, zero)
        distance = Sqrt (safe)
        nearest = ReduceMin <keepdims = 0> (distance, last)
    }"""

    def feed(apart: float) -> Feed:
        gallery = d.normal(1, 4, 64)
        return {"queries": gallery + d.normal(1, 4, 64, scale=apart), "gallery": gallery}

    note = "|a|^2 + |b|^2 - 2ab was calibrated on different items, and meets near duplicates, 3% apart."
    model = build(text, {"w": d.matrix(64, 64)})
    return Case(model, stacked([feed(0.7) for _ in range(16)]), [feed(0.7), feed(0.03)], note, ("dense", "second"))


@case
def noise_schedule_near_one() -> Case:
    d = Draw()
    text = """g (float[1,16] x, int64[1] step) => (float[1,16] score) <float one = {1}> {
        [dense] h = MatMul (x, w)
        a = Tanh (h)
        [head] noise = MatMul (a, v)
        kept = Gather (schedule, step)
        lost = Sub (one, kept)
        sigma = Sqrt (lost)
        score = Div (noise, sigma)
    }"""
    schedule = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)).astype(F)

    def feed(step: int) -> Feed:
        return {"x": d.normal(1, 16), "step": np.array([step])}

    note = "A diffusion table starts at 0.9999, and the model takes 1 minus it; calibration saw steps 50 to 950."
    model = build(text, {"w": d.matrix(), "v": d.matrix(), "schedule": schedule})
    return Case(
        model, stacked([feed(t) for t in range(50, 1000, 50)]), [feed(500), feed(3), feed(0)], note, ("dense", "head")
    )


@case
def track_numbers_in_a_float_column() -> Case:
    d = Draw()
    text = """g (float[1,8,17] rows) => (float[1,8,1] track, float[1,8,16] features)
    <int64[2] parts = {16, 1}> {
        x, track = Split <axis = -1> (rows, parts)
        [dense] h = MatMul (x, w)
        a = Relu (h)
        [head] features = MatMul (a, v)
    }"""

    def feed() -> Feed:
        return {"rows": np.concatenate([d.normal(1, 8, 16), d.integers(1, 9000, 1, 8, 1).astype(F)], -1)}

    note = "Track numbers up to 9000 ride in a float column from input to output, and calibration shows them."
    model = build(text, {"w": d.matrix(), "v": d.matrix()})
    return Case(
        model, stacked([feed() for _ in range(16)]), [feed(), feed()], note, ("dense", "head"), exact=("track",)
    )


@case
def item_number_in_a_float_column() -> Case:
    d = Draw()
    text = """g (float[1,17] row) => (float[1,16] y) <int64[2] parts = {16, 1}, int64[1] last = {-1}> {
        x, number = Split <axis = -1> (row, parts)
        flat = Squeeze (number, last)
        index = Cast <to = 7> (flat)
        item = Gather (table, index)
        [dense] h = MatMul (x, w)
        joined = Add (h, item)
        [head] y = MatMul (joined, v)
    }"""

    def feed(number: int) -> Feed:
        return {"row": np.concatenate([d.normal(1, 16), np.array([[number]], F)], -1)}

    note = "A float feature vector holds a row number; calibration saw popular items only, below 2048."
    model = build(text, {"w": d.matrix(), "v": d.matrix(), "table": d.normal(6000, 16)})
    return Case(model, stacked([feed(n) for n in range(0, 800, 50)]), [feed(7), feed(4097)], note, ("dense", "head"))


@case
def keypoints_in_a_wide_image() -> Case:
    d = Draw()
    text = """g (float[1,4,W] strip) => (float[1,1,1] column, float[1,1,5] described) <int64[3] spread = {1,4,1}, float half = {0.5}> {
        [dense] f = Conv (strip, k)
        [head] heat = Conv (f, kh)
        at = ArgMax <axis = 2> (heat)
        where = Expand (at, spread)
        picked = GatherElements <axis = 2> (f, where)
        descriptor = Transpose <perm = [0,2,1]> (picked)
        pixel = Cast <to = 1> (at)
        column = Add (pixel, half)
        described = Concat <axis = 2> (column, descriptor)
    }"""
    k, kh = d.kernel(4, 4, 1), d.kernel(1, 4, 1)

    def feed(width: int, at: int) -> Feed:
        strip = d.normal(1, 4, width, scale=0.3)
        direction = kh[0, :, 0] @ k[..., 0]
        strip[0, :, at] = 8 * direction / np.linalg.norm(direction)
        return {"strip": strip}

    note = "A keypoint's column is joined to its descriptor: calibrated at 640 px, run at 4000."
    calibration = stacked([feed(640, at) for at in range(20, 640, 80)])
    return Case(
        build(text, {"k": k, "kh": kh}),
        calibration,
        [feed(640, 77), feed(4000, 3501)],
        note,
        ("dense", "head"),
        exact=("column",),
    )


@case
def warp_by_hand_on_a_wide_frame() -> Case:
    d = Draw()
    text = """g (float[1,1,W] frame) => (float[1,1,W] warped)
    <float zero = {0}, float one = {1}, float two = {2}, int64 axis = {2}, int64 next = {1}> {
        [dense] h = Conv <pads = [1,1]> (frame, k1)
        a = Tanh (h)
        [head] flow = Conv <pads = [1,1]> (a, k2)
        shape = Shape (frame)
        count = Gather (shape, axis)
        width = Cast <to = 1> (count)
        grid = Range (zero, width, one)
        free = Add (grid, flow)
        most = Sub (width, two)
        place = Clip (free, zero, most)
        whole = Floor (place)
        part = Sub (place, whole)
        i = Cast <to = 7> (whole)
        j = Add (i, next)
        left = GatherElements <axis = 2> (frame, i)
        right = GatherElements <axis = 2> (frame, j)
        slope = Sub (right, left)
        rise = Mul (slope, part)
        warped = Add (left, rise)
    }"""

    def feed(width: int) -> Feed:
        return {"frame": d.normal(1, 1, width)}

    note = "A frame interpolator adds flow to pixel numbers: calibrated at 64 px, run at 3840."
    model = build(text, {"k1": d.kernel(8, 1, 3), "k2": d.kernel(1, 8, 3)})
    return Case(model, stacked([feed(64) for _ in range(8)]), [feed(64), feed(3840)], note, ("dense", "head"))


@case
def covariance_of_thin_rotated_boxes() -> Case:
    d = Draw()
    text = """g (float[1,8,16] x, float[1,8,2] anchors, float[1,8,1] angle) => (float[1,8,1] extent)
    <float twelfth = {0.0833333}, float zero = {0}> {
        [dense] t = MatMul (x, w)
        grown = Exp (t)
        size = Mul (anchors, grown)
        squares = Mul (size, size)
        moments = Mul (squares, twelfth)
        p, q = Split <axis = -1, num_outputs = 2> (moments)
        c = Cos (angle)
        s = Sin (angle)
        cc = Mul (c, c)
        ss = Mul (s, s)
        cs = Mul (c, s)
        pc = Mul (p, cc)
        qs = Mul (q, ss)
        ps = Mul (p, ss)
        qc = Mul (q, cc)
        xx = Add (pc, qs)
        yy = Add (ps, qc)
        gap = Sub (p, q)
        xy = Mul (gap, cs)
        main = Mul (xx, yy)
        cross = Mul (xy, xy)
        determinant = Sub (main, cross)
        safe = Max (determinant, zero)
        extent = Sqrt (safe)
    }"""

    def feed(long: float, short: float) -> Feed:
        anchors = np.broadcast_to(np.array([long, short], F), (1, 8, 2)) * d.uniform(0.8, 1.2, 1, 8, 2)
        return {"x": d.normal(1, 8, 16), "anchors": anchors, "angle": d.uniform(0.3, 1.2, 1, 8, 1)}

    note = "The overlap of rotated boxes needs ab - c^2: calibrated on cars, run on a pole 40 times as long as wide."
    model = build(text, {"w": d.matrix(16, 2, gain=0.1)})
    return Case(model, stacked([feed(40, 20) for _ in range(16)]), [feed(40, 20), feed(120, 3)], note)


@case
def response_norm_on_a_larger_image() -> Case:
    d = Draw()
    text = """g (float[1,H,W,8] x) => (float[1,H,W,8] y)
    <int64[2] space = {1,2}, int64[1] last = {-1}, float two = {2}, float half = {0.5}, float epsilon = {1e-6}> {
        [dense] h0 = MatMul (x, w)
        h = Relu (h0)
        size = Abs (h)
        square = Pow (size, two)
        total = ReduceSum (square, space)
        length = Pow (total, half)
        usual = ReduceMean (length, last)
        guarded = Add (usual, epsilon)
        share = Div (length, guarded)
        scaled = Mul (h, share)
        joined = Add (scaled, h)
        [head] y = MatMul (joined, v)
    }"""
    note = "Global response normalisation sums squares over the image: calibrated at 14 px, run at 256."
    model = build(text, {"w": d.matrix(8, 8, gain=3), "v": d.matrix(8, 8)})
    return Case(
        model,
        {"x": d.normal(8, 14, 14, 8)},
        [{"x": d.normal(1, side, side, 8)} for side in (14, 256)],
        note,
        ("dense", "head"),
    )


@case
def masked_mean_of_long_audio() -> Case:
    d = Draw()
    text = """g (float[1,4,T] x, float[1,1,T] mask) => (float[1,4,T] y) <int64[1] last = {-1}> {
        [dense] h = Conv (x, k1, bias)
        kept = Mul (h, mask)
        total = ReduceSum (kept, last)
        count = ReduceSum (mask, last)
        mean = Div (total, count)
        centred = Sub (h, mean)
        [head] y = Conv (centred, k2)
    }"""

    def feed(length: int) -> Feed:
        return {"x": d.normal(1, 4, length), "mask": (np.arange(length) < length * 0.9).astype(F)[None, None]}

    note = "Features are centred under a mask: calibrated on 3 s, run on 15 minutes."
    model = build(text, {"k1": d.kernel(4, 4, 1), "k2": d.kernel(4, 4, 1), "bias": d.normal(4)})
    return Case(model, stacked([feed(300) for _ in range(8)]), [feed(300), feed(90000)], note, ("dense", "head"))


@case
def attention_louder_in_late_steps() -> Case:
    d = Draw()
    text = """g (float[1,8,16] x) => (float[1,8,16] y) <float scale = {0.25}> {
        [query] q = MatMul (x, wq)
        kt = Transpose <perm = [0,2,1]> (q)
        raw = MatMul (q, kt)
        scores = Mul (raw, scale)
        p = Softmax (scores)
        [value] v = MatMul (x, wv)
        [mix] y = MatMul (p, v)
    }"""
    wq = np.linalg.qr(d.normal(16, 16))[0].astype(F) * 18

    def feed(level: float) -> Feed:
        x = d.normal(1, 8, 16)
        return {"x": (x / np.linalg.norm(x, axis=-1, keepdims=True) * 4 * level).astype(F)}

    note = "Unscaled attention scores reach 5,000 in calibration; late denoising steps are 3.7 times as large."
    model = build(text, {"wq": wq, "wv": d.matrix()})
    return Case(model, stacked([feed(1) for _ in range(8)]), [feed(1), feed(3.7)], note, ("query", "value", "mix"))


@case
def depth_of_the_sky() -> Case:
    d = Draw()
    text = """g (float[1,32,16] x, float[1,32,3] rays) => (float[1,32,3] points) <float floor = {1e-4}, float focal = {380}> {
        [dense] h = MatMul (x, w)
        disparity = Relu (h)
        guarded = Add (disparity, floor)
        depth = Div (focal, guarded)
        points = Mul (depth, rays)
    }"""
    w = np.abs(d.matrix(16, 1))

    def feed(sky: bool) -> Feed:
        x = d.uniform(3, 12, 1, 32, 16)
        x[:, :4] *= -1 if sky else 1
        return {"x": x, "rays": d.uniform(-1, 1, 1, 32, 3)}

    note = "Depth is a constant over a guarded disparity: calibrated indoors, then the sky has disparity 0."
    return Case(build(text, {"w": w}), stacked([feed(False) for _ in range(8)]), [feed(False), feed(True)], note)


@case
def random_features_fade() -> Case:
    d = Draw()
    text = """g (float[1,12,16] x) => (float[1,12,16] y) <int64[1] last = {-1}, int64[1] tokens = {1}, float half = {0.5}> {
        [dense] q = MatMul (x, w)
        projected = MatMul (q, directions)
        energy = ReduceSumSquare (q, last)
        halved = Mul (energy, half)
        exponent = Sub (projected, halved)
        phi = Exp (exponent)
        phit = Transpose <perm = [0,2,1]> (phi)
        [value] v = MatMul (x, wv)
        summary = MatMul (phit, v)
        top = MatMul (phi, summary)
        totals = ReduceSum (phit, last)
        bottom = MatMul (phi, totals)
        mixed = Div (top, bottom)
        [head] y = MatMul (mixed, wo)
    }"""
    weights = {"w": d.matrix(), "directions": d.normal(16, 32), "wv": d.matrix(), "wo": d.matrix()}
    note = "Performer's features are exp(wx - |x|^2 / 2), and vanish on inputs five times as large."

    def feed(scale):
        return {"x": d.normal(1, 12, 16, scale=scale)}

    return Case(
        build(text, weights),
        stacked([feed(0.3) for _ in range(8)]),
        [feed(0.3), feed(1.5)],
        note,
        ("dense", "value", "head"),
    )


@case
def pyramid_level_of_a_box() -> Case:
    d = Draw()
    text = """g (float[1,64,16] x, float[1,64,2] sizes) => (float[1,64,16] y)
    <float usual = {224}, float ln2 = {0.693147}, float base = {2}, float zero = {0}, float top = {3}, int64[1] last = {-1}> {
        area = ReduceProd <keepdims = 0> (sizes, last)
        side = Sqrt (area)
        ratio = Div (side, usual)
        natural = Log (ratio)
        octaves = Div (natural, ln2)
        shifted = Add (octaves, base)
        whole = Floor (shifted)
        clipped = Clip (whole, zero, top)
        level = Cast <to = 7> (clipped)
        gain = Gather (gains, level)
        [dense] h = MatMul (x, w)
        y = Mul (h, gain)
    }"""

    def feed(least: float, most: float) -> Feed:
        return {"x": d.normal(1, 64, 16), "sizes": d.uniform(least, most, 1, 64, 2)}

    note = "Boxes go to a pyramid level by their area; some lie on a boundary, and some are large."
    model = build(text, {"w": d.matrix(), "gains": d.normal(4, 16)})
    return Case(model, stacked([feed(20, 100) for _ in range(8)]), [feed(111.5, 112.5), feed(100, 600)], note)


@case
def slow_point_far_from_the_origin() -> Case:
    d = Draw()
    text = """g (float[1,8,16] x, float[1,1,2] start) => (float[1,8,2] track, float[1,8,16] y) {
        [dense] step = MatMul (x, w)
        track = Add (start, step)
        moved = Sub (track, start)
        [embed] e = MatMul (moved, u)
        a = Tanh (e)
        [head] y = MatMul (a, v)
    }"""

    def feed(place: float, speed: float) -> Feed:
        return {"x": d.normal(1, 8, 16, scale=speed), "start": d.uniform(place / 2, place, 1, 1, 2)}

    note = "A tracker adds steps to a pixel position and takes the start away again; a point at 500 px barely moves."
    model = build(text, {"w": d.matrix(16, 2), "u": d.matrix(2, 16, gain=0.02), "v": d.matrix()})
    return Case(
        model,
        stacked([feed(500, 40) for _ in range(16)]),
        [feed(500, 40), feed(500, 0.5)],
        note,
        ("dense", "embed", "head"),
    )


@case
def log_of_one_minus_a_probability() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y) <float one = {1}, float tiny = {1e-15}> {
        [dense] h = MatMul (x, w)
        p = Sigmoid (h)
        q = Sub (one, p)
        guarded = Add (q, tiny)
        surprise = Log (guarded)
        [head] y = MatMul (surprise, v)
    }"""
    note = "log(1 - p + 1e-15) of a link predictor that grows sure."
    return Case(
        build(text, {"w": d.matrix(), "v": d.matrix()}),
        {"x": d.normal(32, 16)},
        [d.rows(), d.rows(4)],
        note,
        ("dense", "head"),
    )


@case
def root_of_two_close_squares() -> Case:
    d = Draw()
    text = """g (float[1,16] x, float[1,16] noise, float[1,1] now, float[1,1] next) => (float[1,16] y, float[1,16] kick) {
        [dense] h = MatMul (x, w)
        a = Mul (now, now)
        b = Mul (next, next)
        gap = Sub (a, b)
        up = Sqrt (gap)
        kick = Mul (noise, up)
        y = Add (h, kick)
    }"""

    def feed(now: float, ratio: float) -> Feed:
        return {
            "x": d.normal(1, 16),
            "noise": d.normal(1, 16),
            "now": np.array([[now]], F),
            "next": np.array([[now * ratio]], F),
        }

    note = "A sampler adds noise of sqrt(now^2 - next^2): calibrated with 20 steps, run with 1000."
    calibration = stacked([feed(14 * 0.75**i, 0.75) for i in range(16)])
    return Case(
        build(text, {"w": d.matrix()}),
        calibration,
        [feed(3, 0.75), *(feed(s, 0.996) for s in (9.1, 4.3, 1.1, 0.53))],
        note,
    )


@case
def faint_head_before_batch_norm() -> Case:
    d = Draw()
    text = """g (float[1,8,6,6] x) => (float[1,8,6,6] policy, float[1,2,6,6] value) {
        [dense] h0 = Conv <pads = [1,1,1,1]> (x, k)
        h = Relu (h0)
        [head] policy = Conv (h, kp)
        faint = Conv (h, kv)
        normal = BatchNormalization <epsilon = 1e-16> (faint, gain, shift, mean, variance)
        value = Tanh (normal)
    }"""
    sizes = np.array([1, 3e-7], F)
    weights = {
        "k": d.kernel(8, 8, 3, 3),
        "kp": d.kernel(8, 8, 1, 1),
        "kv": d.kernel(2, 8, 1, 1) * sizes[:, None, None, None],
        "gain": np.ones(2, F),
        "shift": np.zeros(2, F),
        "mean": np.zeros(2, F),
        "variance": sizes**2,
    }
    note = "One channel of a value head has weights near 1e-7, which its batch norm makes up for."

    def feed():
        return {"x": d.normal(1, 8, 6, 6)}

    return Case(build(text, weights), stacked([feed() for _ in range(8)]), [feed(), feed()], note, ("dense", "head"))


@case
def resize_scales_also_multiplied() -> Case:
    d = Draw()
    text = """g (float[1,4,6,4] x) => (float[1,4,12,8] y) <float[4] twice = {1,1,2,2}> {
        [dense] h = Conv (x, k1)
        weighted = Mul (h, twice)
        big = Resize <mode = "linear"> (weighted, , twice)
        [head] y = Conv (big, k2)
    }"""
    note = "One constant is both Resize's scales, which must be FP32, and a factor of a 16-bit Mul."

    def feed():
        return {"x": d.normal(1, 4, 6, 4)}

    model = build(text, {"k1": d.kernel(4, 4, 1, 1), "k2": d.kernel(4, 4, 1, 1)})
    return Case(model, stacked([feed() for _ in range(4)]), [feed()], note, ("dense", "head"))


@case
def output_declared_with_too_few_axes() -> Case:
    d = Draw()
    text = """g (float[T,1,16] x) => (float[1,steps] y) <int64[1] rest = {-1}, int64[1] zero = {0}, int64[1] two = {2}, int64[2] rows = {-1,16}> {
        memory, last = RNN <hidden_size = 16> (x, wi, wh)
        flat = Reshape (memory, rows)
        [dense] h = Gemm (flat, w)
        shape = Shape (x)
        lead = Slice (shape, zero, two)
        target = Concat <axis = 0> (lead, rest)
        y = Reshape (h, target)
    }"""
    note = "A text recogniser declares two axes for an output of three. The checker and ONNX Runtime accept it."
    model = build(
        text, {"wi": d.matrix()[None], "wh": d.matrix(gain=0.5)[None], "w": d.matrix()}, opset=12, ir_version=6
    )
    return Case(model, {"x": d.normal(4, 9, 1, 16)}, [{"x": d.normal(12, 1, 16)}], note)


@case
def power_spectrum_of_a_quiet_voice() -> Case:
    d = Draw()
    text = """g (float[1,1,T] wave) => (float[1,8,frames] y)
    <int64[4] pairs = {1,2,16,-1}, int64[1] parts = {1}, int64[1] time = {2}, float floor = {6e-8}> {
        both = Conv <strides = [16]> (wave, fourier)
        split = Reshape (both, pairs)
        power = ReduceSumSquare <keepdims = 0> (split, parts)
        bands = MatMul (mel, power)
        guarded = Add (bands, floor)
        level = Log (guarded)
        usual = ReduceMean (level, time)
        centred = Sub (level, usual)
        [head] y = Conv (centred, k)
    }"""
    angles = 2 * np.pi * np.arange(1, 17)[:, None] * np.arange(64) / 64
    fourier = (np.concatenate([np.cos(angles), np.sin(angles)]) * np.hanning(64)).astype(F)[:, None]
    k = d.kernel(8, 8, 1)
    weights = {"fourier": fourier, "mel": np.kron(np.eye(8), [0.5, 0.5]).astype(F), "k": k}

    def feed(level):
        return {"wave": d.normal(1, 1, 1600, scale=level)}

    note = "A log-mel front end squares before its filter bank: calibrated at -26 dBFS, run on the noise floor of a 16-bit file."
    return Case(
        build(text, weights), stacked([feed(0.05) for _ in range(8)]), [feed(0.05), feed(6e-5)], note, ("head",)
    )


@case
def exponential_behind_gelu() -> Case:
    d = Draw()
    text = (
        "g (float[1,16] x) => (float[1,16] y) { [dense] h = MatMul (x, w)  e = Exp (h)  a = Gelu (e)  y = Add (a, h) }"
    )
    x = d.normal(16, 16, scale=1.5)
    note = "Exp overflows on inputs three times as large. With Relu in Gelu's place that is foreseen."
    return Case(
        build(text, {"w": d.matrix()}, opset=20, ir_version=9), {"x": x}, [{"x": 3 * row[None]} for row in x], note
    )
