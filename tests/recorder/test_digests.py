"""A recording tells models apart by all their bytes, and recordings of earlier releases still find theirs."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import autocast
from autocast.data.recordings import Recording
from autocast.passes.normalize import load_graph
from autocast.recorder.index import Index
from tests.support.models import STORED, dense, parse, read_feeds, session

pytestmark = pytest.mark.usefixtures("here")
LARGE = 1_100_000  # rows of 16 floats: 67 MiB, of which version 1 skipped a part


def table(rows, path, changed_value=None, **saving):
    """Save a model that adds the first row of a table to its input. The stored recordings depend on its bytes."""
    values = np.arange(rows * 16, dtype=np.int32).astype(np.float32)
    if changed_value is not None:
        values[changed_value] = -1
    text = "g (float[1,16] x) => (float[1,16] y) { row = Gather (table, first)  y = Add (x, row) }"
    onnx.save(parse(text, {"table": values.reshape(rows, 16), "first": np.int64([0])}), path, **saving)


def external(location):
    return {"save_as_external_data": True, "location": location}


def stored_models():
    """Write the models of the stored recordings, each of which was fed its position in this list, from 1."""
    table(LARGE, "large.onnx")
    table(LARGE, "large_data.onnx", **external("large_data.onnx_data"))
    table(100, "usual_data.onnx", **external("usual_data.onnx.data"))
    table(100, "odd_data.onnx", **external("weights.bin"))
    table(100, "from_bytes.onnx")
    return ["large.onnx", "large_data.onnx", "usual_data.onnx", "odd_data.onnx", "from_bytes.onnx"]


def feed(value):
    return {"x": np.full((1, 16), value, np.float32)}


def fed_to(path):
    feeds = read_feeds(load_graph(path), "feeds")
    return [float(feeds[index]["x"][0, 0]) for index in range(len(feeds))]


def test_large_models_that_differ_in_one_value_have_their_own_feeds():
    table(LARGE, "a.onnx")
    table(LARGE, "b.onnx", changed_value=270_000)  # just past the first MiB
    with autocast.record("feeds"):
        session("a.onnx").run(None, feed(1))
        session("b.onnx").run(None, feed(2))
    assert (fed_to("a.onnx"), fed_to("b.onnx")) == ([1], [2])


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize(
    "saving",
    [
        external("weights.bin"),
        external("parts/é"),
        external("w" * 150),
        {"save_as_external_data": True, "all_tensors_to_one_file": False},
    ],
    ids=["odd name", "subfolder", "long name", "a file for each tensor"],
)
def test_models_that_differ_only_in_their_data_files_have_their_own_feeds(saving, as_bytes):
    with autocast.record("feeds"):
        for seed in (1, 2):
            path = Path(f"{seed}/m.onnx")
            os.makedirs(path.parent / "parts")
            onnx.save(dense(seed=seed), path, size_threshold=0, **saving)
            options = ort.SessionOptions()
            if as_bytes:
                options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(seed))
            session(path.read_bytes() if as_bytes else path, options).run(None, feed(seed))
    assert Path("1/m.onnx").read_bytes() == Path("2/m.onnx").read_bytes()
    assert (fed_to("1/m.onnx"), fed_to("2/m.onnx")) == ([1], [2])


def test_models_that_pass_through_one_temporary_file_have_their_own_feeds():
    with autocast.record("feeds"):
        sessions = {}
        for seed in (1, 2):
            onnx.save(dense(seed=seed), f"{seed}.onnx")
            sessions[seed] = session(shutil.copy(f"{seed}.onnx", "temporary.onnx"))
        for seed, loaded in sessions.items():
            loaded.run(None, feed(seed))
    assert (fed_to("1.onnx"), fed_to("2.onnx")) == ([1], [2])


@pytest.mark.parametrize("stored", ["recording-1-data-files", "recording-2"])
def test_a_stored_recording_finds_its_models_by_their_bytes_and_can_be_added_to(stored, caplog):
    shutil.copytree(STORED / stored, "feeds")
    names = stored_models()
    assert [fed_to(name) for name in names] == [[1], [2], [3], [4], [5]]
    with autocast.record("feeds"):
        session("odd_data.onnx").run(None, feed(6))
    assert [fed_to(name) for name in names] == [[1], [2], [3], [4, 6], [5]]
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]


def test_the_links_of_a_version_1_recording_follow_their_models():
    shutil.copytree(STORED / "recording-1-data-files", "feeds")
    names = stored_models()[2:4]
    index = json.loads(Path("feeds/recording.json").read_text())
    producer, consumer = (digest for name in names for digest, m in index["models"].items() if m["name"] == name)
    index["links"] = [{"producer": producer, "output": "y", "consumer": consumer, "input": "x"}]
    Path("feeds/recording.json").write_text(json.dumps(index))
    recording = Recording.open(Path("feeds"))
    digests = recording.find_parts({name: load_graph(name) for name in names})
    assert recording.index.links == {(digests[names[0]], "y", digests[names[1]], "x")}


def test_what_is_written_grows_linearly_with_the_number_of_models(monkeypatch):
    sizes = []
    write = Index.write
    monkeypatch.setattr(Index, "write", lambda index, folder: (sizes.append(len(index.text())), write(index, folder)))

    def written_for(count):
        sizes.clear()
        with autocast.record(f"feeds{count}"):
            for seed in range(count):
                loaded = session(dense(seed=seed))
                for value in range(4):
                    loaded.run(None, feed(value))
        return sum(sizes)

    assert written_for(20) < 5 * written_for(5)
