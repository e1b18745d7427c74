"""Our parsers, on damaged and made-up input: only our own errors may come out.

FUZZ_EXAMPLES sets how many inputs each test tries.
"""

import copy
import io
import json
import os
import re
import shutil
from contextlib import suppress

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.numpy import save as safetensors_bytes

import autocast
from autocast.apps.jobs import KEYS, read_jobs
from autocast.config import Options
from autocast.errors import explain
from autocast.passes.normalize import load_graph
from tests.cases import flow
from tests.support.graphs import PIXELS, taking
from tests.support.models import SAMPLE, STORED, dense, read_feeds, rows

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "100")))
EDITS = st.lists(st.tuples(st.integers(-400, 400), st.integers(0, 3), st.binary(max_size=3)), min_size=1, max_size=3)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(["Infinity", "rms"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def only_our_errors(attempt):
    try:
        attempt()
    except autocast.AutocastError as error:
        assert explain(error)[0] in (2, 3), error


def damaged(raw, edits):
    """Edits fall near either end, where the headers are."""
    raw = bytearray(raw)
    for place, length, new in edits:
        raw[place % len(raw) : place % len(raw) + length] = new
    return bytes(raw)


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


DATA = {
    "stored.npz": saved(np.savez, **rows(2)),
    "compressed.npz": saved(np.savez_compressed, **rows(2)),
    "c.npy": saved(np.save, rows(2)["x"]),
    "c.safetensors": safetensors_bytes(rows(2)),
    "input_0.pb": onnx.numpy_helper.from_array(rows(1)["x"]).SerializeToString(),
    "c.json": json.dumps([{"x": [[1] * 16]}]).encode(),
}


@fuzz
@pytest.mark.parametrize("name", DATA)
@given(edits=EDITS)
def test_data_files(folder, name, edits):
    (folder / name).write_bytes(damaged(DATA[name], edits))

    def attempt():
        feeds = read_feeds(load_graph(dense()), folder / name)
        feeds.check(range(len(feeds)))

    only_our_errors(attempt)


@fuzz
@pytest.mark.parametrize("model", [dense(32), flow.loop_with_nested_if().model], ids=["on disk", "nested"])
@given(edits=EDITS)
def test_model_files(folder, model, edits):
    (folder / "m.onnx").write_bytes(damaged(model.SerializeToString(), edits))
    only_our_errors(lambda: load_graph(folder / "m.onnx"))


@fuzz
@given(
    st.sampled_from(["input_shapes", "val_range", "trt_plugins_precision", "providers", "nodes_to_exclude", "state"]),
    st.text("x:[],-.019e*( fp16nai²", max_size=14),
)
def test_flags(flag, text):
    only_our_errors(lambda: Options.of(**{flag: text}))


def with_one_value_changed(document, data):
    holder = document
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 4))):
            holder[key] = data.draw(VALUES)
            return document
        holder = holder[key]


@fuzz
@pytest.mark.parametrize("kind", ["plan", "statistics"])
@given(data=st.data())
def test_plans_and_statistics(folder, kind, data):
    document = with_one_value_changed(json.loads((STORED / f"{kind}-1.json").read_text()), data)
    (folder / "stored.json").write_text(json.dumps(document))
    only_our_errors(lambda: autocast.convert(SAMPLE, **{kind: folder / "stored.json"}))


@fuzz
@given(st.sampled_from(sorted(KEYS)), VALUES, EDITS | st.just([]))
def test_job_files(folder, key, value, edits):
    text = f'[defaults]\n{key} = {json.dumps(value).replace(":", "=")}\n[[job]]\nonnx_path = "m.onnx"\n'
    with suppress(UnicodeError):
        (folder / "jobs.toml").write_bytes(damaged(text.encode(), edits))
    only_our_errors(lambda: read_jobs(folder / "jobs.toml"))


@fuzz
@given(data=st.data())
def test_recordings(folder, data):
    shutil.copytree(STORED / "recording-1", folder / "feeds", dirs_exist_ok=True)
    document = with_one_value_changed(json.loads((folder / "feeds/recording.json").read_text()), data)
    (folder / "feeds/recording.json").write_text(json.dumps(document))
    only_our_errors(lambda: read_feeds(load_graph(SAMPLE), folder / "feeds").check([0]))


def image_bytes(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save(saved := io.BytesIO(), kind, exif=exif)
    return saved.getvalue()


@fuzz
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["png", "jpeg"])
@given(edits=EDITS)
def test_images(folder, kind, edits):
    (folder / f"a.{kind}").write_bytes(damaged(image_bytes(kind), edits))
    only_our_errors(lambda: read_feeds(load_graph(taking()), folder / f"a.{kind}", preprocess="yolo"))


@fuzz
@pytest.mark.filterwarnings("ignore")
@given(data=st.data(), size=st.sampled_from([8, {"shortest_edge": 8, "longest_edge": 9}, {"height": 8, "width": 9}]))
def test_processor_files(folder, data, size):
    config = {"size": copy.copy(size), "crop_pct": 0.9, "resample": 3, "do_center_crop": False, "crop_size": 8}
    config |= {
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "rescale_factor": 0.1,
        "image_processor_type": "CLIPImageProcessor",
    }
    (folder / "b.png").write_bytes(image_bytes("png"))

    def read_with(settings):
        (folder / "p.json").write_text(json.dumps(settings))
        read_feeds(load_graph(taking()), folder / "b.png", preprocess=folder / "p.json").check([0])

    read_with(config)  # the undamaged file is accepted, so a refusal comes from the damage
    changed = with_one_value_changed(config, data)
    assume(not re.search(r"\d{4}|e\+", json.dumps(changed)))  # the processor would really make so large an image
    only_our_errors(lambda: read_with(changed))
