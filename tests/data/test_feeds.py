import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import autocast
from autocast import CalibrationDataError
from autocast.passes.normalize import load_graph
from tests.support.models import dense, parse, read_feeds, rows, split
from tests.support.readers import Reader


def taking(**inputs):
    declared = ", ".join(f"{kind} {name}" for name, kind in inputs.items())
    name, kind = next(iter(inputs.items()))
    return load_graph(parse(f"g ({declared}) => ({kind} out) {{ out = Identity ({name}) }}"))


def shapes(graph, **arrays):
    feeds = read_feeds(graph, {name: np.ones(shape) for name, shape in arrays.items()})
    return [tuple(array.shape for array in feeds[index].values()) for index in range(len(feeds))]


def saved(save, name="c.npz"):
    def write(arrays, folder):
        save(arrays, Path(folder) / name)
        return Path(folder) / name

    return write


FORMS = {
    "dict": lambda arrays, _: arrays,
    "generator": lambda arrays, _: iter([arrays]),
    "npz": saved(lambda arrays, path: np.savez(path, **arrays)),
    "positional": saved(lambda arrays, path: np.savez(path, *arrays.values())),
    "compressed": saved(lambda arrays, path: np.savez_compressed(path, **arrays)),
    "fortran": saved(lambda arrays, path: np.savez(path, **{k: np.asfortranarray(a) for k, a in arrays.items()})),
    "compressed fortran big-endian": saved(
        lambda arrays, path: np.savez_compressed(path, **{k: np.asfortranarray(a, ">f8") for k, a in arrays.items()})
    ),
    "safetensors": saved(save_file, "c.safetensors"),
}


@settings(max_examples=200)
@given(st.integers(1, 13), st.sampled_from([1, 2, 3, 4, 8, "B"]), st.sampled_from(sorted(FORMS)), st.randoms())
def test_every_sample_reaches_exactly_the_feeds_that_it_should(count, batch, form, random):
    inputs = {"x": f"float[{batch},5]", "ids": f"int64[{batch}]", "knobs": "float[7]"}
    number = np.arange(count)
    arrays = {"x": np.float32(number[:, None] + np.arange(5) / 8), "ids": number, "knobs": np.arange(7.0)}
    if batch in (1, "B"):
        inputs["state"], arrays["state"] = f"float[14,{batch},6]", np.tile(np.float32(number)[:, None], (14, 1, 6))
    size = 1 if batch == "B" else batch
    with tempfile.TemporaryDirectory() as folder:
        feeds = read_feeds(taking(**inputs), FORMS[form](arrays, folder))
        assert len(feeds) == -(-count // size)
        assert sum(map(feeds.samples_in, range(len(feeds)))) == count
        for index in random.sample(range(len(feeds)), len(feeds)):
            feed, wanted = feeds[index], np.arange(index * size, (index + 1) * size) % count
            np.testing.assert_array_equal(feed["x"], arrays["x"][wanted])
            np.testing.assert_array_equal(feed["ids"], wanted)
            np.testing.assert_array_equal(feed["knobs"], arrays["knobs"])
            assert "state" not in feed or np.array_equal(feed["state"], arrays["state"][:, wanted])
        feeds.close()


def test_ten_stacked_camera_samples_are_ten_feeds():
    assert shapes(taking(image="float[1,6,3,4,8]"), image=(10, 6, 3, 4, 8)) == [((1, 6, 3, 4, 8),)] * 10


@pytest.mark.parametrize(
    ("inputs", "arrays"),
    [
        ({"wave": "float[T]"}, {"wave": (100,)}),
        ({"a": "float[N,16]", "b": "float[M,16]"}, {"a": (5, 16), "b": (5, 16)}),
        ({"nodes": "float[N,16]", "edges": "int64[2,E]"}, {"nodes": (5, 16), "edges": (2, 9)}),
        ({"image": "float[1,3,8]", "boxes": "float[K,4]"}, {"image": (1, 3, 8), "boxes": (5, 4)}),
        ({"x": "float[N,16]", "links": "float[N,N]"}, {"x": (5, 16), "links": (5, 5)}),
        ({"x": "float[sequence,1,16]"}, {"x": (5, 1, 16)}),
    ],
)
def test_a_free_axis_that_may_not_count_samples_is_not_split(inputs, arrays):
    assert shapes(taking(**inputs), **arrays) == [tuple(arrays.values())]


def test_a_time_major_model_is_split_on_its_batch_axis():
    assert shapes(taking(x="float[steps,batch,4]"), x=(7, 3, 4)) == [((7, 1, 4),)] * 3


def test_made_up_symbols_agree_when_their_counts_do():
    graph = taking(a="float[unk__1,4]", b="float[unk__2,4]")
    assert [len(shapes(graph, a=(3, 4), b=(rows, 4))) for rows in (3, 5)] == [3, 1]


def test_many_tiny_rows_share_feeds_and_none_is_lost_or_repeated():
    data = rows(10_001)
    feeds = read_feeds(taking(x="float[N,16]"), data)
    assert len(feeds) <= 256
    np.testing.assert_array_equal(np.concatenate([feeds[i]["x"] for i in range(len(feeds))]), data["x"])


def test_unequal_counts_on_one_batch_symbol_are_refused():
    with pytest.raises(CalibrationDataError, match=r"'a' holds 3 samples.*'b' holds 5"):
        shapes(taking(a="float[batch,4]", b="float[batch,4]"), a=(3, 4), b=(5, 4))


class Tensor:
    """The part of a PyTorch tensor that needs a gradient, which NumPy cannot read directly."""

    dtype = "torch.float32"

    def __init__(self, array):
        self.array = array

    def __array__(self, *_):
        raise RuntimeError("Can't call numpy() on Tensor that requires grad")

    def detach(self):
        return self

    cpu = detach

    def numpy(self):
        return self.array


def reusing_a_buffer(data):
    buffer = np.empty((1, 16), np.float32)
    for buffer[:] in data["x"]:
        yield {"x": buffer}


@pytest.mark.parametrize(
    "form",
    [
        lambda data: data["x"],
        lambda data: {"x": data["x"].tolist(), "names": ["a", None]},
        lambda data: list(data["x"]),
        lambda data: [(row,) for row in data["x"]],
        lambda data: {"x": Tensor(data["x"])},
        lambda data: (Tensor(feed["x"]) for feed in split(data)),
        lambda data: Reader(split(data)),
        split,
        reusing_a_buffer,
    ],
)
def test_every_python_form_gives_the_same_verified_result(form):
    expected, report = (autocast.convert(dense(), data).report for data in (rows(), form(rows())))
    assert (report.error, report.to_dict()["calibration"]["samples"]) == (expected.error, 8)


@pytest.mark.parametrize("data", [[], iter([]), Reader([]), 5, [5], {"x": [[1.0], [1.0, 2.0]]}])
def test_what_holds_no_feeds_is_refused(data):
    with pytest.raises(CalibrationDataError):
        autocast.convert(dense(), data)


def test_a_generator_is_verified_in_bounded_memory():
    model = parse("g (float[1,65536] x) => (float[1,65536] y) { y = Tanh (x) }")
    autocast.convert(model, rows(1, 65536))  # so that imports do not count
    tracemalloc.start()
    report = autocast.convert(model, (rows(1, 65536, seed=seed) for seed in range(240))).report
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.passed and peak < 240 * 65536 * 4 / 5


def test_a_sample_that_the_model_cannot_run_is_named():
    model = parse("g (int64[1] i) => (float[1,16] y) { y = Gather (table, i) }", {"table": rows(4)["x"]})
    with pytest.raises(CalibrationDataError, match="sample 2: the original model fails"):
        autocast.convert(model, {"i": np.array([0, 1, 99])})
