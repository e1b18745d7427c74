import pytest

from autocast.analysis.state import state_pairs
from autocast.transforms.normalize import load_graph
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


@pytest.mark.parametrize(
    ("update", "is_state"),
    [
        ("c = Add (b, h)", True),
        ("t = Transpose (h)  c = Gemm (t, h, b)", True),
        ("c = MatMul (b, h)", False),
        ("c = Identity (b)", False),
    ],
)
def test_a_total_is_found_without_telling_names(update, is_state):
    text = f"g (float[8,8] x, float[8,8] b) => (float[8,8] h, float[8,8] c) {{ h = Tanh (x)  {update} }}"
    assert state_pairs(load_graph(parse(text))) == [("b", "c")] * is_state
