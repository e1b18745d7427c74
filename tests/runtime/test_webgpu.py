"""Real FP16 kernels. `make test-webgpu` sets them up, on a software driver where there is no GPU."""

from importlib.util import find_spec

import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import autocast
from tests.apps.test_applications import sampler
from tests.cases import flow, numeric
from tests.cases.kit import Draw
from tests.support.commands import process
from tests.support.graphs import IDS, block, chain, inputs
from tests.support.models import SAMPLE, SAMPLE_DATA, dense, halved, parse, reasons, rows, run, split

pytestmark = [
    pytest.mark.webgpu,
    pytest.mark.skipif(not find_spec("onnxruntime_ep_webgpu"), reason="needs the extra 'webgpu'"),
]


def test_the_sample_is_calibrated_and_verified_on_the_device(tmp_path):
    flags = ["--providers", "webgpu", "--verify_on", "webgpu", "--output_path", tmp_path / "o.onnx"]
    ended = process("--onnx_path", SAMPLE, "-d", SAMPLE_DATA, *flags)
    assert ended.code == 0 and "of 200 feeds, on webgpu" in ended.out and "100.0% of multiply-adds" in ended.out


def test_the_device_ruins_a_plain_conversion_that_the_cpu_passes_and_not_ours():
    plain, feed = convert_float_to_float16(block(), keep_io_types=True), split(IDS)[0]
    assert run(plain, feed)[0] == pytest.approx(run(block(), feed)[0], abs=2)
    assert not autocast.compare(block(), plain, IDS, verify_on="webgpu").passed
    assert autocast.compare(block(), autocast.convert(block(), IDS), IDS, verify_on="webgpu").passed


def test_the_device_calibrates_as_the_cpu_does():
    on_device, on_cpu = (
        autocast.calibrate(dense(), rows(), providers=p).to_dict()["ranges"] for p in ("webgpu", "cpu")
    )
    assert {k: v["max"] for k, v in on_device.items()} == pytest.approx(
        {k: v["max"] for k, v in on_cpu.items()}, rel=1e-4
    )


def test_the_search_runs_on_the_device():
    result = autocast.convert(chain(6, culprit=3), inputs(8, 1), verify_on="webgpu")
    assert result.report.passed and set(reasons(result)) == {"up", "down"}


@pytest.mark.parametrize("tolerance", [0.02, 0.004])
def test_the_error_that_is_predicted_without_the_device_is_the_devices(tolerance):
    result = autocast.convert(chain(), inputs(8, 1), target="webgpu", tolerance=tolerance)
    measured = autocast.compare(chain(), result, inputs(8, 2), verify_on="webgpu").error
    assert measured == pytest.approx(result.report.error, rel=0.2)


def test_the_search_on_the_device_gives_fp32_arithmetic():
    # On TensorRT Casts cost nothing. On ONNX Runtime, layers this small are faster in FP32 than between Casts.
    result = autocast.convert(chain(8), inputs(8, 1), verify_on="webgpu", target="tensorrt", tolerance=0.002)
    assert result.report.passed and result.plan.fp32_arithmetic and not reasons(result)


def test_a_large_mean_holds_on_the_device():
    model = parse("g (float[1,2,80,80] x) => (float[1,2,1,1] y) { y = GlobalAveragePool (x) }")
    data = {"x": Draw().normal(2, 2, 80, 80) + 20}
    assert not autocast.compare(model, halved(model), data, verify_on="webgpu").passed
    assert autocast.compare(model, autocast.convert(model, data), data, verify_on="webgpu").passed


@pytest.mark.parametrize(
    "make",
    [numeric.mask_times_lowest_float, numeric.rms_norm_overflow, numeric.rotary_positions, flow.if_reads_outer_scope],
)
def test_hazards_hold_on_the_device(make):
    case = make()
    report = autocast.compare(
        case.model, autocast.convert(case.model, case.calibration), case.evaluation, verify_on="webgpu"
    )
    assert report.passed and report.error > 0


def test_both_models_are_timed_on_the_device():
    report = autocast.convert(dense(), rows(), verify_on="webgpu").report
    times = report.to_dict()["verification"]["measured_seconds"]
    assert 0 < times["before"] < 1 and 0 < times["after"] < 1 and "Measured" in str(report)


def test_an_application_runs_its_converted_model_on_the_device(tmp_path):
    original, converted, *command = sampler(tmp_path, gain=1.05)
    ended = process("compare", original, converted, "--verify_on", "webgpu", "--tolerance", "0.05", *command)
    assert ended.code == 0 and "by webgpu" in ended.out, ended
