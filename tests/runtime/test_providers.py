from importlib.util import find_spec

import numpy as np
import pytest

import autocast
from autocast.graph.sessions import with_plugin_domain
from autocast.graph.weights import Retype
from autocast.parsing import Provider
from autocast.runtime import providers as library
from autocast.runtime.providers import INSTALL_CUDA, provider_options, visible_gpus
from tests.cases import flow, numeric
from tests.support.commands import process, refusal
from tests.support.graphs import IDS, block
from tests.support.models import dense, parse, rows, write_dense

without_gpu = pytest.mark.skipif(bool(visible_gpus()), reason="needs a machine without an NVIDIA GPU")


def gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not visible_gpus(), reason="needs an NVIDIA GPU")(test))


@without_gpu
def test_a_gpu_that_is_not_there_is_one_error_with_the_mend(tmp_path):
    model, data = write_dense(tmp_path)
    ended = process("--onnx_path", model, "-d", data, "--providers", "cuda:0")
    assert (ended.code, ended.out, len(ended.err.splitlines())) == (2, "", 1)
    assert "'cuda:0'" in ended.err and INSTALL_CUDA in ended.err


@without_gpu
@pytest.mark.parametrize(
    "options", [{"providers": "trt"}, {"providers": "dml:1"}, {"verify_on": "cuda"}, {"verify_on": "trt"}]
)
def test_nothing_runs_on_the_cpu_in_silence(options):
    with pytest.raises(autocast.ProviderError):
        autocast.convert(dense(), rows(), **options)


@without_gpu
def test_with_the_cpu_listed_too_it_is_a_warning(caplog):
    assert autocast.convert(dense(), rows(), providers=["cuda:0", "cpu"]).report.passed
    assert "because cpu is listed too" in caplog.text


def test_a_missing_plugin_library_is_named(tmp_path):
    model, data = write_dense(tmp_path)
    assert "absent.so does not exist" in refusal("--onnx_path", model, "-d", data, "--trt_plugins", "absent.so")


def test_two_wheels_are_detected_and_explained(tmp_path, monkeypatch):
    assert library.wheel_clash() is None
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (folder := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    warning = autocast.convert(dense(), rows()).report.to_dict()["warnings"][0]
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in warning


def test_the_reference_has_tf32_off_and_plugins_are_joined_as_the_runtime_wants():
    assert provider_options(Provider("cuda", 1), ()) == {"device_id": "1", "use_tf32": "0"}
    assert provider_options(Provider("trt"), ("a.so", "b.so"))["trt_extra_plugin_lib_paths"] == "a.so;b.so"


def test_verifying_on_the_cpu_means_emulation():
    assert autocast.convert(dense(), rows(), verify_on="cpu").report.to_dict()["verification"]["method"] == "emulation"


@pytest.mark.filterwarnings("ignore:overflow")
def test_the_runtimes_cast_gives_numpys_bits():
    values = np.random.default_rng(0).integers(0, 2**32, 1 << 20, np.uint32).view(np.float32)
    halfway = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = np.concatenate([values[~np.isnan(values)], (halfway[1:] + halfway[:-1]) / 2])
    assert Retype(10)(values).tobytes() == values.astype(np.float16).tobytes()


@gpu
@pytest.mark.parametrize(
    "case", [numeric.rms_norm_overflow, numeric.detector_keeps_some_boxes, flow.loop_with_nested_if]
)
def test_cuda_calibrates_as_the_cpu_does(case):
    on_cuda, on_cpu = (
        autocast.calibrate(case().model, case().calibration, providers=p).to_dict()["ranges"] for p in ("cuda", "cpu")
    )
    assert {k: v["max"] for k, v in on_cuda.items()} == pytest.approx(
        {k: v["max"] for k, v in on_cpu.items()}, rel=1e-4
    )


@gpu
@pytest.mark.parametrize("low", ["fp16", "bf16"])
@pytest.mark.parametrize("device", ["cuda:0", "trt"])
def test_a_result_is_verified_on_the_gpu(device, low):
    if device == "trt" and not find_spec("tensorrt"):
        pytest.skip("needs TensorRT's Python package")
    report = autocast.convert(block(), IDS, low_precision_type=low, providers="cuda", verify_on=device).report
    assert report.passed and report.error > 0 and report.to_dict()["verification"]["method"] == device


def test_plugins_of_any_domain_run_in_the_one_where_the_runtime_looks_for_them():
    text = "g (float[2] x) => (float[2] y) { a = mine.Pool (x)  b = Sample (a)  c = Relu (b)  y = mine.Pool (c) }"
    moved = with_plugin_domain(parse(text, domain="mine"))
    assert [node.domain for node in moved.graph.node] == ["trt.plugins", "trt.plugins", "", "trt.plugins"]
    assert "trt.plugins" in [entry.domain for entry in moved.opset_import]
