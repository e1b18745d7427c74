"""Small graphs that are easy to convert wrongly, judged by the yardstick on data that calibration never saw."""

import onnx
import pytest

import autocast
from tests.cases import field, flow, numeric, structure, unseen  # noqa: F401  (importing a theme registers its cases)
from tests.cases.kit import CASES
from tests.support.models import low_nodes, measure, run


def interface(model):
    weights = {tensor.name for tensor in model.graph.initializer}
    values = [*(value for value in model.graph.input if value.name not in weights), *model.graph.output]
    return [(value.name, str(value.type)) for value in values]


@pytest.mark.parametrize("keep_io_types", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_the_result_is_valid_accurate_and_low(name, keep_io_types):
    case = CASES[name]()
    converted = autocast.convert(case.model, case.calibration, keep_io_types=keep_io_types).to_proto()

    widened = [(n, t if keep_io_types else t.replace("elem_type: 10", "elem_type: 1")) for n, t in interface(converted)]
    assert widened == interface(case.model)
    for feed in case.evaluation:
        run(converted, feed)
    verdict = measure(case.model, converted, case.evaluation)
    assert verdict.worst <= 0.01, case.note
    assert not verdict.mismatched, case.note
    assert not keep_io_types or not set(case.exact) & set(verdict.inexact), case.note
    assert set(case.must_be_low) <= set(verdict.low_nodes)


@pytest.mark.parametrize("name", CASES)
def test_converting_a_result_again_is_harmless(name):
    case = CASES[name]()
    once = autocast.convert(case.model, case.calibration, keep_io_types=True).to_proto()
    twice = autocast.convert(once, case.calibration, keep_io_types=True).to_proto()
    assert measure(case.model, twice, case.evaluation).worst <= 0.01
    assert low_nodes(once) <= low_nodes(twice)
    run(twice, case.evaluation[0])


@pytest.mark.parametrize("name", CASES)
def test_bf16_is_valid_and_passes(name):
    case = CASES[name]()
    result = autocast.convert(case.model, case.calibration, low_precision_type="bf16")
    onnx.checker.check_model(result.to_proto(), full_check=True)
    assert result.report.passed


@pytest.mark.parametrize(
    "name",
    [
        "mask_times_lowest_float",
        "fully_masked_row",
        "epsilon_guards_zero_row",
        "rms_norm_overflow",
        "rms_norm_underflow",
        "variance_by_subtraction",
        "tiny_weights",
        "shape_arithmetic_in_float",
        "floor_picks_a_bucket",
        "rotary_positions",
        "grid_sample_coordinates",
        "loop_accumulates",
    ],
)
def test_roles_hold_with_no_data_at_all(name):
    case = CASES[name]()
    verdict = measure(case.model, autocast.convert_to_f16(case.model), case.evaluation)
    assert verdict.worst <= 0.01, case.note
    assert not verdict.mismatched
    assert set(case.must_be_low) <= set(verdict.low_nodes)
