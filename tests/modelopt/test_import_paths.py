"""Programs written for ModelOpt, with only the package's name replaced."""

import subprocess
import sys

import onnx
import pytest

import autocast
from tests.support.models import dense, low_nodes, write_dense


def test_the_public_names_are_where_modelopt_has_them():
    from autocast.modelopt import configure_logging, convert_to_f16
    from autocast.modelopt.convert import convert_to_mixed_precision
    from autocast.modelopt.logging_config import logger
    from autocast.modelopt.nodeclassifier import NodeRuleBase

    ours = autocast.convert_to_f16, autocast.convert_to_mixed_precision, autocast.NodeRuleBase
    assert (convert_to_f16, convert_to_mixed_precision, NodeRuleBase) == ours
    configure_logging(None)
    assert logger.level == 20


def test_the_command_line_works_as_a_program_and_as_functions(here):
    from autocast.modelopt.__main__ import get_parser, main

    write_dense(here)
    flags = ["--onnx_path", "m.onnx", "-d", "c.npz", "-ne", "first"]
    assert get_parser().parse_args(flags).low_precision_type == "fp16"
    assert main(flags) == onnx.load("m.fp16.onnx") and "first" not in low_nodes(onnx.load("m.fp16.onnx"))
    assert subprocess.run([sys.executable, "-m", "autocast.modelopt", *flags, "-t", "bf16"]).returncode == 0
    assert (here / "m.bf16.onnx").exists()


@pytest.mark.parametrize(
    "path", ["precisionconverter import PrecisionConverter", "nodeclassifier import NodeClassifier"]
)
def test_an_internal_class_says_what_to_use(path):
    with pytest.raises(ImportError, match=r"internal to ModelOpt.*nodes_to_exclude"):
        exec(f"from autocast.modelopt.{path}")


def test_a_missing_model_is_a_file_not_found_error_too():
    with pytest.raises(FileNotFoundError, match=r"^nowhere\.onnx: cannot read") as caught:
        autocast.convert_to_mixed_precision("nowhere.onnx")
    assert isinstance(caught.value, autocast.ModelError)


def test_an_opset_below_the_models_gives_a_warning(caplog):
    assert autocast.convert_to_f16(dense(), opset=11).opset_import == dense().opset_import
    assert "--opset 11 is below the model's" in caplog.text
