import io
import json
import os
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import autocast
from autocast import CalibrationDataError
from autocast.passes.normalize import load_graph
from tests.data import forms
from tests.support.commands import process
from tests.support.models import dense, measure, parse, read_feeds, rows

ACCEPTED = [name for name, form in forms.FORMS.items() if not form.refusal_names]
REFUSED = [name for name, form in forms.FORMS.items() if form.refusal_names]
X = rows(6)["x"]


def samples(data, model=None):
    feeds = read_feeds(load_graph(model or dense()), data)
    return np.concatenate([next(iter(feeds[index].values())) for index in range(len(feeds))])


@pytest.mark.parametrize("name", ACCEPTED)
def test_the_last_sample_counts(name, tmp_path):
    form = forms.FORMS[name]
    model = forms.model(form.inputs)
    result = autocast.convert(model, form.write(tmp_path), keep_io_types=True)
    verdict = measure(model, result, [forms.loud_feed(form.inputs)])
    assert verdict.error <= 0.01 and "calm" in verdict.low_nodes


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_cause(name, tmp_path):
    form = forms.FORMS[name]
    with pytest.raises(CalibrationDataError) as caught:
        autocast.convert(forms.model(form.inputs), form.write(tmp_path))
    assert [word for word in form.refusal_names if word.lower() not in str(caught.value).lower()] == []


def test_a_folder_or_a_glob_may_mix_formats(tmp_path):
    from polygraphy.json import save_json

    np.savez(tmp_path / "s1.npz", x=X[:2])
    np.save(tmp_path / "s2.npy", X[2])
    save_file({"x": X[3:5]}, tmp_path / "s3.safetensors")
    save_json({"x": X[5:]}, str(tmp_path / "s10.json"))
    (tmp_path / "labels.json").write_text('{"0": "cat"}')
    (tmp_path / "s11.py").write_text("raise SystemExit('a script in a folder is never run')")
    for data in (tmp_path, str(tmp_path / "s*"), [tmp_path / "s1.npz", tmp_path]):
        np.testing.assert_array_equal(samples(data), X)


def test_npy_files_named_after_the_inputs_go_together(tmp_path):
    np.save(tmp_path / "image.npy", forms.images())
    np.save(tmp_path / "ids.npy", np.zeros((10, 3), int))
    np.testing.assert_array_equal(samples(tmp_path, forms.model(forms.IDS)), forms.images())


def test_test_data_sets_match_several_inputs_by_position(tmp_path):
    for index, image in enumerate(forms.images()):
        (folder := tmp_path / f"test_data_set_{index}").mkdir()
        for position, array in enumerate((image[None], np.zeros((1, 3), np.int64))):
            onnx.save_tensor(onnx.numpy_helper.from_array(array), folder / f"input_{position}.pb")
    np.testing.assert_array_equal(samples(tmp_path, forms.model(forms.IDS)), forms.images())


def test_bf16_data_is_read_from_npz_and_safetensors(tmp_path):
    narrow = X.astype(ml_dtypes.bfloat16)
    np.savez(tmp_path / "c.npz", x=narrow)
    save_file({"x": narrow}, tmp_path / "c.safetensors")
    for name in ("c.npz", "c.safetensors"):
        np.testing.assert_array_equal(samples(tmp_path / name), narrow.astype(np.float32))


def test_a_named_script_is_run_with_its_neighbours_importable(tmp_path):
    (tmp_path / "neighbour_of_loader.py").write_text("VALUE = 3")
    (tmp_path / "loader.py").write_text(
        "import numpy as np\ndef load_data():\n    from neighbour_of_loader import VALUE\n"
        "    yield {'x': np.full((1, 16), VALUE)}\ndef broken():\n    raise KeyError('no disk')\n"
    )
    assert samples(str(tmp_path / "loader.py")).tolist() == [[3] * 16]
    for function, words in (("broken", "raised KeyError"), ("absent", "no function 'absent'")):
        with pytest.raises(CalibrationDataError, match=words):
            samples(f"{tmp_path / 'loader.py'}:{function}")


def test_pickled_tensors_in_json_are_never_loaded(tmp_path):
    (path := tmp_path / "c.json").write_text(json.dumps([{"x": {"tensor": "gAJ9", "polygraphy_class": "Tensor"}}]))
    with pytest.raises(CalibrationDataError, match="never loaded"):
        samples(path)


@pytest.mark.parametrize(
    ("inputs", "arrays", "words"),
    [
        (forms.ONE, {"image": np.full((2, 3, 16), 1e40)}, "1e\\+40"),
        ({**forms.ONE, "n": "int32[1]"}, {"image": forms.images(2), "n": np.array([1, 2**33])}, "'n', sample 1"),
        (forms.ONE, {"image": forms.images().astype(complex)}, "complex128"),
        (forms.ONE, {"image": forms.images().transpose(0, 2, 1)}, r"image.transpose\(0, 2, 1\)"),
        (forms.IDS, {"arr_0": forms.images()}, "1 unnamed"),
        (
            {**forms.ONE, "knobs": "float[3]"},
            {"image": forms.images(1), "knobs": np.ones(2)},
            r"'knobs' has shape \[2\]",
        ),
    ],
)
def test_what_would_lose_data_is_refused(tmp_path, inputs, arrays, words):
    np.savez(tmp_path / "c.npz", **arrays)
    with pytest.raises(CalibrationDataError, match=words):
        autocast.convert(forms.model(inputs), tmp_path / "c.npz")


def claiming(shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return header.getvalue()


def write_beyond_a_limit(path):
    if path.name == "claim.npz":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("image.npy", claiming((10**9, 3, 16)))
        return
    start = {"sample.npy": claiming((1, 50_000_000, 16)), "header.npy": b"\x93NUMPY\x02\x00\xff\xff\xff\xff"}
    path.write_bytes(start.get(path.name, b"["))
    os.truncate(path, 4 << 30)


@pytest.mark.skipif(os.name != "posix", reason="needs a memory cap and sparse files")
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("claim.npz", "truncated"),
        ("sample.npy", "limit of 2 GiB"),
        ("header.npy", "header"),
        ("big.json", "limit of 512"),
    ],
)
def test_past_a_limit_the_refusal_needs_no_memory(tmp_path, name, words):
    import resource

    onnx.save(forms.model(forms.FREE), tmp_path / "m.onnx")
    write_beyond_a_limit(tmp_path / name)
    ended = process(
        *("--onnx_path", tmp_path / "m.onnx", "-d", tmp_path / name),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30)),
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
    )
    assert ended.code == 2 and words in ended.err, ended.err


def test_an_archive_is_opened_once_for_all_its_inputs(tmp_path, monkeypatch):
    names = [f"x{number}" for number in range(20)]
    model = parse(
        f"g ({', '.join(f'float[1,2] {name}' for name in names)}) => (float[1,2] y) {{ y = Sum ({', '.join(names)}) }}"
    )
    np.savez_compressed(tmp_path / "c.npz", **dict.fromkeys(names, np.ones((3, 2))))
    feeds, opened, original = read_feeds(load_graph(model), tmp_path / "c.npz"), [], zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda path: opened.append(path) or original(path))
    feeds.check(range(3))
    assert len(opened) == 1
