"""What is released stays. A name may be added to these lists, but none may leave or move."""

import inspect
import pickle

import pytest

import autocast
from autocast.cli import flags_of
from autocast.config import DECLARATIONS
from autocast.errors import explain
from tests.support.models import dense, rows

RANDOM = "preprocess steps state input_shapes val_range seed"
SHARED = f"""output_path fuse min_speedup low_precision_type keep_io_types force_io_types tolerance atol rtol metric target gpu batch_size opset nodes_to_exclude nodes_to_include
    op_types_to_exclude op_types_to_include data_max init_max init_conversion_max_bytes max_depth_of_reduction no_rescale
    external_data verify_samples verify_on providers trt_plugins trt_plugins_precision check_build profile_shapes {RANDOM} statistics plan save_plan
    report calibrate_per_node use_standalone_type_inference"""
CALIBRATE = f"output_path providers trt_plugins {RANDOM} shard workers scheduler"
COMPARE = (
    f"target gpu batch_size tolerance atol rtol metric verify_samples verify_on providers trt_plugins {RANDOM} report"
)


def test_the_public_names():
    names = """AutocastError CalibrationDataError ModelError ProviderError SpeedupError ToleranceError NodeRuleBase Plan Report Statistics Result UsageError
        __version__ calibrate compare configure_logging convert convert_to_f16 convert_to_mixed_precision emulate record"""
    assert set(autocast.__all__) == set(names.split())
    assert all(hasattr(autocast, name) for name in autocast.__all__)


@pytest.mark.parametrize(
    ("function", "positional", "keywords"),
    [
        ("convert", "model calibration_data", f"{SHARED} custom_rule"),
        ("calibrate", "model calibration_data", CALIBRATE),
        ("compare", "original converted calibration_data", COMPARE),
        ("emulate", "model output_path", "target gpu"),
        ("record", "folder", ""),
        ("configure_logging", "level log_file", ""),
        (
            "convert_to_mixed_precision",
            """onnx_path low_precision_type nodes_to_exclude op_types_to_exclude nodes_to_include op_types_to_include data_max
            init_max keep_io_types calibration_data custom_rule init_conversion_max_bytes providers trt_plugins
            trt_plugins_precision max_depth_of_reduction opset use_standalone_type_inference calibrate_per_node""",
            "",
        ),
        (
            "convert_to_f16",
            """model low_precision_type keep_io_types op_block_list tensor_block_dict trt_plugins
            use_standalone_type_inference opset nodes_to_exclude""",
            "target",
        ),
    ],
)
def test_the_signatures(function, positional, keywords):
    parameters = inspect.signature(getattr(autocast, function)).parameters.values()
    assert [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == positional.split()
    assert {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} == set(keywords.split())


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("convert", f"onnx_path calibration_data {SHARED}"),
        ("calibrate", f"onnx_path calibration_data {CALIBRATE}"),
        ("compare", f"calibration_data {COMPARE}"),
        ("record", "output_path"),
        ("emulate", "output_path target gpu"),
        ("batch", "report shard workers scheduler"),
    ],
)
def test_the_flags(command, flags):
    assert set(flags_of(command)) == {*flags.split(), "log_level"}


def test_the_members_of_results():
    result = autocast.convert(dense(), rows())
    assert {name for name in dir(result) if not name.startswith("_")} == {"plan", "report", "save", "to_proto"}
    assert isinstance(result.plan, autocast.Plan) and isinstance(result.report, autocast.Report)
    for kind, more in ((autocast.Plan, ()), (autocast.Statistics, ("merge",)), (autocast.Report, ("passed", "error"))):
        assert all(hasattr(kind, name) for name in ("save", "load", "to_dict", *more))


@pytest.mark.parametrize(
    ("name", "code", "is_value_error"),
    [
        ("AutocastError", 1, False),
        ("ModelError", 2, True),
        ("CalibrationDataError", 2, True),
        ("UsageError", 2, True),
        ("ProviderError", 2, False),
        ("ToleranceError", 3, False),
    ],
)
def test_the_errors_and_their_exit_codes(name, code, is_value_error):
    error = getattr(autocast, name)("why")
    assert isinstance(error, autocast.AutocastError) and isinstance(error, ValueError) == is_value_error
    assert explain(error) == (code, "why")


def test_a_report_reads_as_the_summary():
    result = autocast.convert(dense(), rows())
    assert isinstance(result, autocast.Result)
    assert str(result.report).startswith("Converted the model to model.fp16.onnx\n") and "passed" in str(result.report)


@pytest.mark.parametrize(
    "function",
    [
        "convert",
        "calibrate",
        "compare",
        "emulate",
        "record",
        "configure_logging",
        "convert_to_f16",
        "convert_to_mixed_precision",
    ],
)
def test_every_parameter_is_documented(function):
    function = getattr(autocast, function)
    undocumented = [name for name in inspect.signature(function).parameters if f" {name}: " not in function.__doc__]
    assert not undocumented


@pytest.mark.parametrize("command", ["convert", "compare", "calibrate"])
def test_each_option_with_a_flag_is_a_keyword_of_its_function(command):
    declared = {name for name, option in DECLARATIONS.items() if command in option.commands}
    assert declared and declared <= set(inspect.signature(getattr(autocast, command)).parameters)


def test_a_result_survives_pickling_with_the_weights_that_lie_in_scratch_space():
    result = autocast.convert(dense(64), rows(4, 64))
    copy = pickle.loads(pickle.dumps(result))
    expected = result.to_proto()
    del result
    assert copy.to_proto() == expected and copy.report.passed
