from autocast.analysis.dataflow import Along, downstream, upstream
from autocast.transforms.normalize import load_graph
from tests.support.models import parse

# `late` depends on `z` only from the second iteration on, through the state that the loop feeds back.
LOOP = """g (float[4] x, float[4] z, int64 n, int64[2] i) => (float[4] y, float[K,4] all, float[2] picked) {
    y, all = Loop (n, , x) <body = step (int64 t, bool go, float[4] s) => (bool on, float[4] next, float[4] late) {
        on = Identity (go)  late = Neg (s)  next = Add (s, z) }>
    picked = Gather (x, i) }"""


def test_a_fact_goes_around_a_loop():
    graph = load_graph(parse(LOOP))
    assert set(downstream(graph, {"z": None}, lambda node: True).values) == {"z", "next", "s", "y", "late", "all"}
    assert {"x", "z"} <= set(upstream(graph, {"all": None}, lambda node: True).values)


def test_indices_are_not_data():
    graph = load_graph(parse(LOOP))
    assert "picked" in downstream(graph, {"i": None}, lambda node: True, Along.ALL).values
    assert "picked" not in downstream(graph, {"i": None}, lambda node: True, Along.DATA).values
