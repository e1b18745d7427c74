"""A spelled-out norm or GELU is planned as one node, unless the user treats its parts apart."""

import itertools
import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import autocast
from autocast.plan import Reason
from tests.support.blocks import BLOCK_TOKENS, FLAX_SPELLINGS, GELU_SPELLINGS, NORM_SPELLINGS, stack
from tests.support.models import low_nodes, measure, reasons, run, split

FEEDS = split(BLOCK_TOKENS)


def planned(result):
    return {node["name"]: node["op_type"] for node in result.report.to_dict()["nodes"]}


def ops(result):
    return {node.op_type for node in result.to_proto().graph.node}


@pytest.mark.parametrize(("opset", "stream"), [(11, 1), (13, 1e5), (17, 1e5)])
@pytest.mark.parametrize(("norm", "gelu"), list(zip(NORM_SPELLINGS, itertools.cycle(GELU_SPELLINGS))))
def test_each_spelling_is_one_16_bit_node_with_its_last_nodes_name(norm, gelu, opset, stream):
    model = stack(norm, gelu, stream, opset)
    result = autocast.convert(model, BLOCK_TOKENS)
    assert planned(result)["make_n0"].endswith("Normalization") and planned(result)["make_a0"] == "Gelu"
    assert not reasons(result) and measure(model, result, FEEDS).worst < 0.01
    onnx.checker.check_model(result.to_proto(), full_check=True)
    assert result.to_proto().opset_import == model.opset_import
    run(result.to_proto(), FEEDS[0])


@pytest.mark.parametrize(("opset", "stream"), [(13, 1e5), (17, 1)])
@pytest.mark.parametrize("norm", FLAX_SPELLINGS)
def test_a_norm_from_flax_is_one_16_bit_node(norm, opset, stream):
    model = stack(norm, "tanh by products", stream, opset)
    result = autocast.convert(model, BLOCK_TOKENS)
    assert planned(result)["make_n0"].endswith("Normalization")
    assert not reasons(result) and measure(model, result, FEEDS).worst < 0.01
    onnx.checker.check_model(result.to_proto(), full_check=True)
    run(result.to_proto(), FEEDS[0])
    assert autocast.convert(model, plan=result.plan).to_proto() == result.to_proto()


@pytest.mark.parametrize(("name", "number"), [("share", 1 / 33), ("zero", 0.5)])
def test_a_formula_that_only_resembles_flaxs_norm_is_left_as_it_is(name, number):
    model = stack("by tf2onnx")
    (constant,) = [tensor for tensor in model.graph.initializer if tensor.name == name]
    constant.CopyFrom(onnx.numpy_helper.from_array(np.float32(number), name))
    assert planned(autocast.convert(model, BLOCK_TOKENS))["make_n0"] == "Add"


def test_onnxs_own_operators_are_used_where_the_opset_has_them():
    assert "LayerNormalization" in ops(autocast.convert(stack(), BLOCK_TOKENS))
    assert {"RMSNormalization", "Gelu"} <= ops(autocast.convert(stack("rms by reciprocal"), BLOCK_TOKENS, opset=23))


@pytest.mark.parametrize(("target", "opset"), [("any", 17), ("cuda", 20)])
def test_only_onnx_runtime_gets_a_later_opset_for_a_gelu_in_bf16(target, opset):
    result = autocast.convert(stack(), BLOCK_TOKENS, low_precision_type="bf16", target=target)
    assert result.to_proto().opset_import[0].version == opset


def test_a_norm_is_right_on_inputs_whose_squares_leave_fp16():
    model = stack("rms by reciprocal")
    larger = [{"x": feed["x"] * 1000} for feed in FEEDS]
    assert measure(model, autocast.convert_to_f16(model), larger).worst < 0.01


@pytest.mark.parametrize(
    "options",
    [{"nodes_to_exclude": "make_n0c$"}, {"op_types_to_exclude": "Sub"}, {"max_depth_of_reduction": 16}],
    ids=str,
)
def test_a_flag_that_names_a_part_of_a_norm_is_obeyed_and_replayed(options):
    result = autocast.convert(stack(), BLOCK_TOKENS, **options)
    assert {"make_n0c", "make_n0m"} - low_nodes(result) and planned(result)["make_n0c"] == "Sub"
    assert autocast.convert(stack(), plan=result.plan).to_proto() == result.to_proto()


def test_a_flag_may_name_the_operator_that_a_norm_becomes(caplog):
    result = autocast.convert(stack(opset=13), BLOCK_TOKENS, op_types_to_exclude="LayerNormalization")
    assert reasons(result)["make_n0"].startswith("excluded") and "matches no node" not in caplog.text
    run(result.to_proto(), FEEDS[0])


def test_a_part_that_is_added_to_a_plan_takes_its_norm_apart():
    plan = autocast.convert(stack(), BLOCK_TOKENS).plan
    result = autocast.convert(stack(), BLOCK_TOKENS, plan=replace(plan, fp32={"make_n0v": Reason("mine")}))
    assert reasons(result) == {"make_n0v": "mine"} and planned(result)["make_n1"] == "LayerNormalization"


def test_a_plan_of_an_earlier_release_keeps_every_node(tmp_path):
    model = stack("rms by reciprocal")
    stored = autocast.convert(model, BLOCK_TOKENS).plan.to_dict()
    del stored["rewritten"], stored["fuser"], stored["options"]["fuse"]
    (tmp_path / "p.json").write_text(json.dumps(stored | {"version": 2, "fp32": {"make_n0r": "variance: as it was"}}))
    replayed = autocast.convert(model, plan=tmp_path / "p.json").to_proto()
    assert {node.name for node in model.graph.node} <= {node.name for node in replayed.graph.node}


def test_a_norm_whose_inside_is_read_elsewhere_stays_apart():
    model = stack()
    model.graph.output.append(onnx.helper.make_tensor_value_info("n0v", onnx.TensorProto.FLOAT, [1, 8, 1]))
    result = autocast.convert(model, BLOCK_TOKENS)
    assert result.report.passed and planned(result)["make_n0"] == "Add"


def test_a_gate_that_is_no_gelu_is_left_as_it_is():
    model = stack(gelu="tanh")
    (slope,) = [tensor for tensor in model.graph.initializer if tensor.name == "slope"]
    slope.CopyFrom(onnx.numpy_helper.from_array(np.float32(0.81), "slope"))
    assert "Gelu" not in planned(autocast.convert(model, BLOCK_TOKENS)).values()
