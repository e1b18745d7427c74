from hypothesis import given
from hypothesis import strategies as st

from autocast.graph.dataflow import Along, Direction, destinations, downstream, origins, solve, upstream
from autocast.passes.normalize import load_graph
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


BRANCHES = """g (float[4] x, float[4] z, bool c) => (float[4] y) {
    t = Transpose (x)  both = Concat <axis = 0> (t, z)  [bend] b = Tanh (both)  [flip] n = Neg (t)
    y = If (c) <then_branch = a () => (float[4] p) { p = Neg (n) }, else_branch = b () => (float[4] q) { q = Abs (z) }> }"""


def moves(node):
    return node.op in ("Transpose", "Concat")


def test_a_fact_leaves_either_branch_of_an_if():
    graph = load_graph(parse(BRANCHES))
    for source in "xz":
        assert "y" in downstream(graph, {source: None}, lambda node: True, Along.DATA).values


def test_each_value_has_the_label_of_the_first_source_to_arrive():
    reach = downstream(load_graph(parse(BRANCHES)), {"x": "first", "z": "second"}, moves)
    assert reach.values == {"x": "first", "t": "first", "z": "second", "both": "first"}


def test_origins_and_destinations_lie_just_beyond_the_nodes_that_pass():
    graph = load_graph(parse(BRANCHES))
    assert set(origins(graph, "both", moves)) == {"x", "z"}
    assert origins(graph, "b", moves) == ["b"]
    assert {node.name for node in destinations(graph, "x", moves)} == {"bend", "flip"}


def test_a_join_takes_a_loop_to_its_fixpoint():
    def count_steps(node, steps):
        return dict.fromkeys(node.outputs, min(max(steps.get(value, 0) for value in node.inputs) + 1, 50))

    steps = solve(load_graph(parse(LOOP)), Direction.FORWARD, {"z": 0}, count_steps, join=max)
    assert steps["y"] == 50 and "picked" not in steps


@given(st.data())
def test_without_loops_each_node_is_visited_once_and_reach_is_the_transitive_closure(data):
    lines, ancestors = [], {"v0": set(), "v1": set()}
    for number in range(2, data.draw(st.integers(3, 20))):
        first, second = (data.draw(st.sampled_from(list(ancestors))) for _ in range(2))
        lines.append(f"v{number} = Add ({first}, {second})")
        ancestors[f"v{number}"] = {first, second} | ancestors[first] | ancestors[second]
    last = list(ancestors)[-1]
    graph = load_graph(parse(f"g (float v0, float v1) => (float {last}) {{ {' '.join(lines)} }}"))
    visited = []

    def passes(node):
        visited.append(node)
        return True

    reached = downstream(graph, {"v0": None}, passes).values
    assert set(reached) == {"v0"} | {value for value, before in ancestors.items() if "v0" in before}
    assert len(visited) == len(set(visited))
    assert set(upstream(graph, {last: None}, passes).values) == {last} | ancestors[last]
