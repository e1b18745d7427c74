"""The order of the samples changes nothing, and derived feeds cost no more than the user's own."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import autocast
from tests.cases import unseen
from tests.support.graphs import chain, inputs
from tests.support.models import measure, parse

ATTENTION = unseen.attention_louder_in_late_steps()
AWKWARD = np.concatenate(
    [np.zeros((1, 8, 16), np.float32), np.ones((1, 8, 16), np.float32), ATTENTION.calibration["x"]]
)
REQUESTS = {
    "the rules' plan, with a blank and a flat sample": (ATTENTION.model, "x", AWKWARD, {}),
    "a search on some of the feeds": (chain(8), "x0", inputs(24, 1)["x0"], {"tolerance": 6e-4, "verify_samples": 9}),
}


@pytest.mark.parametrize("request_name", REQUESTS)
def test_the_order_of_the_samples_does_not_change_the_plan(request_name):
    model, name, samples, options = REQUESTS[request_name]
    expected = autocast.convert(model, {name: samples}, **options).plan.to_dict()
    assert expected["fp32"]

    @settings(max_examples=6)
    @given(st.permutations(range(len(samples))))
    def check(order):
        assert autocast.convert(model, {name: samples[order]}, **options).plan.to_dict() == expected

    check()


def test_a_blank_first_sample_leaves_the_protection_against_larger_inputs_on():
    result = autocast.convert(ATTENTION.model, {"x": AWKWARD[[0, *range(2, len(AWKWARD))]]})
    assert measure(ATTENTION.model, result, ATTENTION.evaluation).worst < 0.01


def test_shards_agree_with_one_run_on_which_feed_to_derive_from():
    whole = autocast.calibrate(ATTENTION.model, {"x": AWKWARD})
    shards = [autocast.calibrate(ATTENTION.model, {"x": AWKWARD}, shard=f"{first}/3") for first in (2, 0, 1)]
    assert autocast.Statistics.merge(shards).to_dict() == whole.to_dict()


@pytest.mark.parametrize(
    "picking",
    [
        "i = NonZero (above)  r = Gather (x, i)",
        "r = Compress (x, above)",
        """any = Constant <value = bool {1}> ()
        i = If (any) <then_branch = t () => (int64[1,?] a) { a = NonZero (above) },
                      else_branch = e () => (int64[1,?] b) { b = NonZero (above) }>
        r = Gather (x, i)""",
    ],
)
def test_a_derived_feed_lets_no_more_values_through_a_threshold(picking):
    text = f"""g (float[1000] x) => (float y) <float limit = {{2.5}}> {{
        above = Greater (x, limit)  {picking}  ones = Div (r, r)  count = ReduceSum <keepdims = 0> (ones)
        y = Mul (count, count)  twice = Add (x, x) }}"""
    data = {"x": np.random.default_rng(0).standard_normal((2, 1000)).astype(np.float32)}
    ranges = autocast.calibrate(parse(text), data).to_dict()["ranges"]
    assert ranges["twice"]["response"]["to_larger"] == 4
    assert ranges["count"].get("response", {"to_larger": 1})["to_larger"] == 1
