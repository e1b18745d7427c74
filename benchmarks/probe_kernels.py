"""Finds out what a runtime takes in 16 bits, by giving it the one-node models of ONNX's own operator tests."""

from __future__ import annotations

import copy
import multiprocessing
import os
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_TYPES = {"fp32": TensorProto.FLOAT, "fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
_IR_VERSION = 11


Features = frozenset[int | str]  # the positions of the inputs that are given, and the names of the attributes


class Form(NamedTuple):
    """One way of using an operator."""

    node: onnx.NodeProto
    opset: int
    arrays: dict[str, np.ndarray]

    @property
    def features(self) -> Features:
        positions = {position for position, name in enumerate(self.node.input) if name}
        return frozenset(positions | {attribute.name for attribute in self.node.attribute})

    def without(self, positions: Collection[int]) -> Form:
        node = copy.deepcopy(self.node)
        node.input[:] = ["" if position in positions else name for position, name in enumerate(node.input)]
        return Form(node, self.opset, {name: array for name, array in self.arrays.items() if name in node.input})


def forms() -> Iterator[Form]:
    """A test for each combination of inputs, attributes and shapes that has an FP32 input."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = collect_testcases(None)
    seen = set()
    for test in tests:
        graph, inputs = test.model.graph, test.data_sets[0][0]
        if (
            len(graph.node) != 1
            or graph.node[0].domain
            or not all(isinstance(a, np.ndarray | np.generic) for a in inputs)
        ):
            continue
        arrays = {value.name: np.asarray(array) for value, array in zip(graph.input, inputs, strict=True)}
        form = Form(graph.node[0], test.model.opset_import[0].version, arrays)
        key = (form.node.op_type, form.features, frozenset(array.shape for array in arrays.values()))
        has_floats = any(array.dtype == np.float32 and array.size for array in arrays.values())
        if has_floats and key not in seen and not any(a.HasField("g") for a in form.node.attribute):
            seen.add(key)
            yield form


def model_of(form: Form, type_name: str, opset: int) -> onnx.ModelProto | None:
    """The form in this float type, with constants for all inputs but the first; None if ONNX has no such thing."""
    dtype = helper.tensor_dtype_to_np_dtype(_TYPES[type_name])
    if not onnx.defs.has(form.node.op_type, opset):
        return None
    parameters = onnx.defs.get_schema(form.node.op_type, opset).inputs
    fixed = {name for name, parameter in zip(form.node.input, parameters, strict=False) if "(" in parameter.type_str}
    arrays = {k: a.astype(dtype) if a.dtype == np.float32 and k not in fixed else a for k, a in form.arrays.items()}
    (first, array), *constants = arrays.items()
    graph = helper.make_graph(
        [form.node],
        "probe",
        [helper.make_tensor_value_info(first, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)],
        [onnx.ValueInfoProto(name=name) for name in form.node.output if name],
        [numpy_helper.from_array(array, name) for name, array in constants],
    )
    model = helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=[helper.make_opsetid("", opset)])
    with suppress(onnx.shape_inference.InferenceError):
        return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    return None


def refused_by_tensorrt() -> tuple[str, dict[str, dict[str, list[int | str]]]]:
    """For each operator and type that builds in FP32 only: the inputs and attributes that are to blame, if any are."""
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
    import polygraphy.backend.trt  # noqa: F401  (once, and not in each child)
    import tensorrt_rtx  # noqa: F401

    building: dict[tuple[str, str], list[Features]] = defaultdict(list)
    failing: dict[tuple[str, str], list[Features]] = defaultdict(list)
    for form in forms():
        if not _form_builds(form, "fp32"):
            continue
        for type_name in ("fp16", "bf16"):
            key = (form.node.op_type, type_name)
            if model_of(form, type_name, form.opset) is None:
                continue
            if _form_builds(form, type_name):
                building[key].append(form.features)
                continue
            failing[key].append(form.features)
            building[key] += [fewer.features for fewer in _simplified(form) if _form_builds(fewer, type_name)]

    refused: dict[str, dict[str, list[int | str]]] = defaultdict(dict)
    for op, type_name in sorted(failing):
        refused[op][type_name] = features_to_blame(building[op, type_name], failing[op, type_name])
    return f"TensorRT-RTX {metadata.version('tensorrt-rtx')}", refused


def features_to_blame(building: list[Features], failing: list[Features]) -> list[int | str]:
    """The features that only failing forms have. None, if that does not explain every failure."""
    harmless = frozenset().union(*building)
    if not building or any(features <= harmless for features in failing):
        return []
    return sorted(frozenset().union(*failing) - harmless, key=str)


def _simplified(form: Form) -> Iterator[Form]:
    """The form with just one of its optional inputs, for each of them."""
    parameters = onnx.defs.get_schema(form.node.op_type, form.opset).inputs
    optional = {i for i, parameter in enumerate(parameters) if parameter.option.name == "Optional"} & form.features
    return (form.without(optional - {kept}) for kept in sorted(optional))


def _form_builds(form: Form, type_name: str) -> bool:
    model = model_of(form, type_name, form.opset)
    return model is not None and _builds(model)


def _builds(model: onnx.ModelProto) -> bool:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool, suppress(BrokenProcessPool):
        return pool.submit(_builds_here, model.SerializeToString()).result()
    return False


def _builds_here(model: bytes) -> bool:
    from autocast.runtime.tensorrt import build_engine

    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    with tempfile.TemporaryDirectory() as folder, suppress(Exception):
        path = Path(folder) / "model.onnx"
        path.write_bytes(model)
        return build_engine(path, {}, []) is not None
    return False


def webgpu_opsets(first_opset: int) -> tuple[str, dict[str, dict[str, list[int]]]]:
    """For each operator and type, the opsets at which some form of it loads with the CPU ruled out."""
    by_op = defaultdict(list)
    for form in forms():
        # Older versions of an operator may lack the test's other inputs and its attributes.
        first = form.node.input[0]
        bare = Form(helper.make_node(form.node.op_type, [first], form.node.output[:1]), 0, {first: form.arrays[first]})
        by_op[form.node.op_type] += [form, bare] if form.node.op_type.startswith("Reduce") else [form]
    found: dict[str, dict[str, list[int]]] = {}
    for op, own_forms in sorted(by_op.items()):
        opsets = [n for n in range(first_opset, onnx.defs.onnx_opset_version() + 1) if onnx.defs.has(op, n)]
        versions = {opset: onnx.defs.get_schema(op, opset).since_version for opset in opsets}
        found[op] = {}
        for type_name in ("fp32", "fp16"):
            working = set()
            for version in set(versions.values()):
                models = (model_of(form, type_name, max(version, first_opset)) for form in own_forms)
                if any(model is not None and _loads_on_webgpu(model) for model in models):
                    working.add(version)
            found[op][type_name] = [opset for opset in opsets if versions[opset] in working]
    return metadata.version("onnxruntime-ep-webgpu"), found


def _loads_on_webgpu(model: onnx.ModelProto) -> bool:
    from autocast.parsing import Provider
    from autocast.runtime.providers import FATAL_ONLY, Backend, create_session, onnxruntime

    settings = onnxruntime().SessionOptions()
    settings.log_severity_level = FATAL_ONLY
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with suppress(Exception):
        return bool(create_session(model.SerializeToString(), settings, Backend((Provider("webgpu"),))))
    return False
