"""Models that run on their own state."""

import numpy as np
import pytest

import autocast
from autocast.passes.normalize import load_graph
from tests.cases.kit import Draw
from tests.support.models import halved, parse, read_feeds, rows, run

DECODER = """g (int64[batch,length] input_ids, int64[batch,total] attention_mask, int64[batch,length] position_ids,
    float[batch,past_length,16] past_key, bool[1] use_cache_branch)
    => (float[batch,length,32] logits, float[batch,total,16] present_key) <int64[1] second = {1}> {
    e = Gather (table, input_ids)  p = Gather (table, position_ids)  h = Add (e, p)
    present_key = Concat <axis = 1> (past_key, h)  keys = Transpose <perm = [0,2,1]> (present_key)  s = MatMul (h, keys)
    seen = Cast <to = 1> (attention_mask)  wide = Unsqueeze (seen, second)  kept = Mul (s, wide)  a = Softmax (kept)
    mixed = MatMul (a, present_key)  logits = MatMul (mixed, head) }"""


def decoder():
    return parse(DECODER, {"table": Draw().normal(32, 16, scale=0.5), "head": Draw(1).matrix(16, 32)})


def stream(state="state", updated="state_out", batch=1):
    text = f"""g (float[{batch},16] x, float[{batch},16] {state}) => (float[{batch},16] y, float[{batch},16] {updated}) {{
        a = MatMul (x, w)  b = MatMul ({state}, w)  c = Add (a, b)  {updated} = Tanh (c)  y = MatMul ({updated}, w) }}"""
    return parse(text, {"w": Draw().matrix()})


def feeds_of(model, data, **options):
    feeds = read_feeds(load_graph(model), data, **options)
    return [feeds[index] for index in range(len(feeds))]


def test_a_prompt_is_continued_greedily_with_its_mask_positions_and_flag():
    data = {"input_ids": np.array([[0, 5, 6, 0]]), "attention_mask": np.array([[0, 1, 1, 0]])}
    first, second, third = feeds_of(decoder(), data, steps=2)
    logits, cache = run(decoder(), first)
    assert first["past_key"].shape == (1, 0, 16) and np.array_equal(second["past_key"], cache)
    assert first["input_ids"].tolist() == [[0, 5, 6]] and second["input_ids"].tolist() == [[logits[0, -1].argmax()]]
    assert [feed["position_ids"].tolist() for feed in (first, second, third)] == [[[0, 0, 1]], [[2]], [[3]]]
    assert third["attention_mask"].tolist() == [[0, 1, 1, 1, 1]]
    assert [feed["use_cache_branch"].item() for feed in (first, second, third)] == [False, True, True]


def test_a_model_that_takes_one_token_at_a_time_is_fed_its_prompt():
    text = DECODER.replace("batch,length", "batch,1").replace("position_ids", "input_pos")
    model = parse(text, {"table": Draw().normal(32, 16, scale=0.5), "head": Draw(1).matrix(16, 32)})
    feeds = feeds_of(model, {"input_ids": np.array([[4, 5, 6]])}, steps=1)
    chosen = run(model, feeds[2])[0].argmax()
    assert [feed["input_ids"].item() for feed in feeds] == [4, 5, 6, chosen]
    assert [feed["input_pos"].item() for feed in feeds] == [0, 1, 2, 3]
    assert [feed["attention_mask"].shape[1] for feed in feeds] == [1, 2, 3, 4]


def test_a_decoder_converts_from_its_tokens_alone():
    report = autocast.convert(decoder(), np.arange(12).reshape(3, 4), steps=5).report
    assert report.passed and report.to_dict()["totals"]["low_share"] == 1
    assert "3 samples in 18 feeds" in str(report) and "own state, for up to 6 steps" in str(report)


@pytest.mark.parametrize("form", [lambda x: {"x": x}, lambda x: x, lambda x: [{"x": row[None]} for row in x]])
@pytest.mark.parametrize("batch", [1, "batch", "?"])
def test_the_samples_of_a_streaming_model_are_consecutive_steps(form, batch):
    model, x = stream(batch=batch), rows(300)["x"]
    feeds = feeds_of(model, form(x))
    assert len(feeds) == 300 and feeds[0]["state"].tolist() == [[0] * 16]
    assert feeds[200]["state"] == pytest.approx(run(model, feeds[199])[1], abs=1e-6)


def test_each_clip_starts_from_zero():
    assert [bool(feed["state"].any()) for feed in feeds_of(stream(), [rows(2), rows(3)])] == [
        False,
        True,
        False,
        True,
        True,
    ]


def test_a_state_that_counts_is_fed_back_too():
    text = """g (float[1,16] x, int64[1] cached_len) => (float[1,16] y, int64[1] new_cached_len) <int64[1] one = {1}> {
        y = Tanh (x)  new_cached_len = Add (cached_len, one) }"""
    assert [feed["cached_len"].item() for feed in feeds_of(parse(text), rows(3))] == [0, 1, 2]


def test_a_pair_that_is_not_found_can_be_named():
    model = stream("alpha", "omega")
    with pytest.raises(autocast.CalibrationDataError, match="--state"):
        autocast.convert(model, rows())
    with pytest.raises(autocast.UsageError, match="no output 'alpha'"):
        autocast.convert(model, rows(), state="alpha:omega")
    assert "up to 8 steps" in str(autocast.convert(model, rows(), state="omega:alpha").report)


def test_drift_shows_and_the_search_removes_it():
    """The rotation grows by 0.04% a step in FP16, which no single step shows."""
    text = """g (float[1,16] x, float[1,16] state) => (float[1,16] y, float[1,16] state_out) {
        both = Concat <axis = 1> (x, state)  [turn] state_out = MatMul (both, w)  y = MatMul (state_out, v) }"""
    weights = {"w": np.vstack([np.eye(16), 0.9998 * np.eye(16)]).astype(np.float32), "v": Draw().matrix()}
    model, x = parse(text, weights), 1 + rows(300)["x"]
    steps = feeds_of(model, {"x": x})
    assert autocast.compare(model, halved(model), steps).passed
    assert not autocast.compare(model, halved(model), {"x": x}).passed
    assert autocast.compare(model, autocast.convert(model, {"x": x}), {"x": x}).passed


def test_a_quiet_clip_after_a_long_one_is_verified_too():
    model = stream()
    checked = autocast.convert(model, [rows(300), rows(10, scale=0.01)], verify_samples=64).report.to_dict()
    verified = [entry["feed"] for entry in checked["verification"]["feeds"]]
    assert len(verified) == 64 and {299, 309} <= set(verified) and checked["verification"]["longest_run"] >= 22


def test_data_that_has_the_state_only_in_part_is_refused():
    with pytest.raises(autocast.CalibrationDataError, match="has the state 'state', but"):
        autocast.convert(stream(), [rows(2), {**rows(2), "state": rows(2)["x"]}])


def test_integer_audio_is_no_prompt():
    text = """g (int16[1,T] pcm, float[1,1] state) => (float[1,T] y, float[1,1] state_out) {
        x = Cast <to = 1> (pcm)  y = Add (x, state)  state_out = Tanh (state) }"""
    assert [feed["pcm"].tolist() for feed in feeds_of(parse(text), np.int16([[1, 2], [3, 4]]))] == [[[1, 2]], [[3, 4]]]
