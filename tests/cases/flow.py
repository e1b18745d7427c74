"""Cases about subgraphs, local functions and sequences."""

import numpy as np

from tests.cases.kit import Case, Draw, Feed, add_weights, build, case, data, graphs


def both_branches(d: Draw, scale: float = 1.0) -> tuple[Feed, list[Feed]]:
    """Calibration that takes the then-branch, and evaluation that takes each in turn."""

    def feed(flag: bool) -> Feed:
        return {**d.rows(scale), "flag": np.array([flag])}

    return feed(True), [feed(True), feed(False)]


@case
def if_reads_outer_scope() -> Case:
    d = Draw()
    text = """g (float[4,16] x, bool[1] flag) => (float[4,16] y) {
        [dense] h = MatMul (x, w)
        y = If (flag) <
            then_branch = yes () => (float[4,16] a) { [inner] a = MatMul (h, w) },
            else_branch = no () => (float[4,16] b) { b = Add (h, x) }
        >
    }"""
    note = "Branches read an outer input, weight and activation, each in the type they need."
    return Case(build(text, {"w": d.matrix()}), *both_branches(d), note, ("dense", "inner"))


@case
def if_branches_share_names() -> Case:
    d = Draw()
    text = """g (float[4,16] x, bool[1] flag) => (float[4,16] y) {
        y = If (flag) <
            then_branch = yes () => (float[4,16] out) {
                [dense] h = MatMul (x, w)
                out = Tanh (h)
            },
            else_branch = no () => (float[4,16] out) {
                h = MatMul (x, w)
                out = Relu (h)
            }
        >
    }"""
    model = build(text, {})
    for branch in list(graphs(model.graph))[1:]:
        add_weights(branch, {"w": d.matrix()})
    note = "A model that is one If converts, and same-named tensors in its branches stay apart."
    return Case(model, *both_branches(d), note)


@case
def if_overflows_in_unseen_branch() -> Case:
    d = Draw()
    text = """g (float[4,16] x, bool[1] flag) => (float[4,16] y) {
        [dense] h = MatMul (x, w)
        y = If (flag) <
            then_branch = yes () => (float[4,16] a) { a = Neg (h) },
            else_branch = no () => (float[4,16] b) {
                square = Mul (h, h)
                b = Sqrt (square)
            }
        >
    }"""
    note = "A branch that calibration never entered is not assumed to be safe in FP16."
    return Case(build(text, {"w": d.matrix()}), *both_branches(d, 110), note)


@case
def loop_with_nested_if() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y, float[3,4,16] history)
    <int64 trips = {3}, bool go = {1}, int64 zero = {0}> {
        y, history = Loop (trips, go, x) <
            body = step (int64 i, bool more, float[4,16] state)
            => (bool again, float[4,16] next, float[4,16] seen) {
                again = Identity (more)
                [dense] h = MatMul (state, w)
                first = Equal (i, zero)
                next = If (first) <
                    then_branch = yes () => (float[4,16] a) { a = Add (h, x) },
                    else_branch = no () => (float[4,16] b) { b = Tanh (h) }
                >
                seen = Identity (h)
            }
        >
    }"""
    note = "Loop state keeps one type, and a value read from two scopes up has the right one."
    return Case(build(text, {"w": d.matrix()}), *data(d.rows), note)


@case
def loop_accumulates() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y)
    <int64 trips = {800}, bool go = {1}, float dt = {0.01}> {
        [dense] h = MatMul (x, w)
        delta = Mul (h, dt)
        y = Loop (trips, go, h) <
            body = step (int64 i, bool more, float[4,16] total) => (bool again, float[4,16] next) {
                again = Identity (more)
                next = Add (total, delta)
            }
        >
    }"""
    note = "A total built from hundreds of small steps is carried in FP32."
    return Case(build(text, {"w": d.matrix()}), *data(d.rows), note)


@case
def local_function() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[4,16] y) {
        [dense] h = MatMul (x, w)
        y = local.Squash (h)
    }
    <domain: "local", opset_import: ["": 18]>
    Squash (value) => (result) {
        half = Constant <value = float {0.5}> ()
        scaled = Mul (value, half)
        result = Tanh (scaled)
    }"""
    note = "An FP32 constant inside a local function never meets an FP16 argument."
    return Case(build(text, {"w": d.matrix()}, domain="local"), *data(d.rows), note)


@case
def sequence_split_and_join() -> Case:
    d = Draw()
    text = """g (float[4,16] x) => (float[5,16] y) <int64 first = {0}> {
        [dense] h = MatMul (x, w)
        rows = SplitToSequence (h)
        row = SequenceAt (rows, first)
        bent = Tanh (row)
        longer = SequenceInsert (rows, bent)
        y = ConcatFromSequence <axis = 0> (longer)
    }"""
    note = "A sequence is never cast, and what goes into it has its element type."
    return Case(build(text, {"w": d.matrix()}), *data(d.rows), note)
