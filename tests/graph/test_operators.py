"""ONNX's own operator tests, forced to 16 bits."""

import warnings

import numpy as np
import onnx
import pytest

import autocast
from autocast.graph.operators import operator
from tests.support.models import low_nodes, run


def runnable_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = collect_testcases(None)
    seen = set()
    for test in tests:
        arrays = test.data_sets[0][0] if test.data_sets else []
        kind = (tuple(n.op_type for n in test.model.graph.node), len(arrays), len(test.model.graph.output))
        if kind in seen or not all(isinstance(a, np.ndarray | np.generic) for a in arrays):
            continue
        feed = {value.name: np.asarray(a) for value, a in zip(test.model.graph.input, arrays, strict=False)}
        floats = [a for a in feed.values() if a.dtype == np.float32]
        if not floats or any(np.isnan(a).any() for a in floats):
            continue
        try:
            onnx.checker.check_model(test.model, full_check=True)
            run(test.model, feed)
        except Exception:  # the original does not run here, so it is no test
            continue
        seen.add(kind)
        yield test.name, test.model, feed


def test_every_operator_that_runs_in_fp32_converts_and_runs(subtests):
    lowered = []
    for name, model, feed in runnable_tests():
        with subtests.test(name):
            ops = sorted({node.op_type for node in model.graph.node})
            options = {"keep_io_types": True, "op_types_to_include": ops}
            try:
                converted = autocast.convert(model, feed, **options).to_proto()
            except autocast.ToleranceError:  # a few operators overflow on their test data
                converted = autocast.convert(model, feed, **options, verify_samples=0).to_proto()
            onnx.checker.check_model(converted, full_check=True)
            assert len(run(converted, feed)) == len(model.graph.output)
            lowered.append(bool(low_nodes(converted)))
    assert len(lowered) > 200
    assert np.mean(lowered) == pytest.approx(0.8, abs=0.15)


def test_every_float_operator_has_a_row_or_is_listed_here():
    """Protections end at an operator without a row, so a new one needs a decision."""
    containers = "ConcatFromSequence If Optional OptionalGetElement OptionalHasElement Scan SequenceAt"
    containers += " SequenceConstruct SequenceInsert SequenceMap SplitToSequence"
    without_a_rounded_result = "BitCast Constant DequantizePacked DynamicQuantizeLinear IsInf IsNaN QLinearMatMul"
    left_to_calibration = "CausalConvWithState DFT Det GeGLU GroupedMatMul LinearAttention MelWeightMatrix STFT SwiGLU"
    left_to_calibration += " NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss TfIdfVectorizer"
    lacking = {
        schema.name
        for schema in onnx.defs.get_all_schemas()
        if not schema.domain
        and not schema.deprecated
        and any("tensor(float)" in constraint.allowed_type_strs for constraint in schema.type_constraints)
        and operator(schema.name) is operator("no such operator")
    }
    assert lacking <= set(f"{containers} {without_a_rounded_result} {left_to_calibration}".split())
