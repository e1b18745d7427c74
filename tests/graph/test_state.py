import pytest

from autocast.graph.state import state_pairs
from autocast.passes.normalize import load_graph
from tests.support.models import parse


def pairs(inputs, outputs):
    def declared(names):
        return ", ".join(f'float[1,8] "{name}"' for name in names)

    body = "  ".join(f'"{output}" = Tanh ("{inputs[0]}")' for output in outputs)
    return state_pairs(load_graph(parse(f"g ({declared(inputs)}) => ({declared(outputs)}) {{ {body} }}")))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("past_key_values.0.key", "present.0.key"),
        ("state_in", "state_out"),
        ("conv_cache", "new_conv_cache"),
        ("input_h1", "output_h1"),
        ("tra_in", "tra_out"),
    ],
)
def test_state_is_found_by_its_names(old, new):
    assert pairs(["audio", old], ["speech", new]) == [(old, new)]


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        (["input_image"], ["output_image"]),
        (["input_image", "input_mask"], ["output_image", "output_mask"]),
        (["image_in"], ["image_out", "score"]),
        (["hidden_states"], ["hidden_states_out"]),
        (["input_1"], ["output_1"]),
    ],
)
def test_an_input_and_an_output_of_the_same_kind_are_not_state(inputs, outputs):
    assert pairs(inputs, outputs) == []


def test_a_second_stream_with_a_residual_is_not_state():
    text = """g (float[1,8] left, float[1,8] right) => (float[1,8] a, float[1,8] b) {
        h = Tanh (left)  a = Add (left, h)  b = Add (right, h) }"""
    assert state_pairs(load_graph(parse(text))) == []
