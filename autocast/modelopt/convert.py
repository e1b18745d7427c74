"""The functions of NVIDIA ModelOpt AutoCast, with the same arguments in the same order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx import ModelProto

from autocast import api
from autocast.arrays import BF16
from autocast.config import NodeRule, Options
from autocast.conversion import convert_model
from autocast.errors import not_mirrored
from autocast.files import AnyPath
from autocast.graph.load import ModelSource, name_of
from autocast.graph.operators import QUANTIZING
from autocast.graph.save import to_proto
from autocast.log import keeping_warnings, warn
from autocast.measure import Request
from autocast.passes.retype import load_original
from autocast.runtime.providers import plugin_paths

__getattr__ = not_mirrored(
    "DEFAULT_(DATA|INIT)_MAX|PrecisionConverter|NodeClassifier",
    "Leave an argument out, or pass None, to get its default.",
)


def convert_to_mixed_precision(
    onnx_path: ModelSource,
    low_precision_type: str = "fp16",
    nodes_to_exclude: Sequence[str] | None = None,
    op_types_to_exclude: Sequence[str] | None = None,
    nodes_to_include: Sequence[str] | None = None,
    op_types_to_include: Sequence[str] | None = None,
    data_max: float | None = None,
    init_max: float | None = None,
    keep_io_types: bool = False,
    calibration_data: Any = None,
    custom_rule: NodeRule | None = None,
    init_conversion_max_bytes: float | None = None,
    providers: Sequence[str] | None = None,
    trt_plugins: Sequence[AnyPath] | None = None,
    trt_plugins_precision: Sequence[str] | None = None,
    max_depth_of_reduction: float | None = None,
    opset: int | None = None,
    use_standalone_type_inference: bool = False,
    calibrate_per_node: bool = False,
    **more: Any,
) -> ModelProto:
    """Calibrate, convert and verify, and return the converted model.

    Args:
        onnx_path: A path, or an ``onnx.ModelProto``.
        low_precision_type: "fp16" or "bf16".
        nodes_to_exclude: Keep in FP32 the nodes whose names start with a match of these regular expressions.
        op_types_to_exclude: Keep these operator types in FP32.
        nodes_to_include: Force the matching nodes to 16 bits. Include beats exclude.
        op_types_to_include: Force these operator types to 16 bits.
        data_max: Keep a node in FP32 if an activation is larger. The default comes from the format.
        init_max: The same for weights.
        keep_io_types: Leave the model's inputs and outputs in FP32.
        calibration_data: Samples for the model's inputs, in any form that ``autocast.convert`` takes.
        custom_rule: A ``NodeRuleBase`` that says which nodes must stay in FP32.
        init_conversion_max_bytes: Store larger weights in FP32, and cast them at run time.
        providers: Where the FP32 model runs.
        trt_plugins: TensorRT plugin libraries.
        trt_plugins_precision: The types of plugins, such as "Op:fp16".
        max_depth_of_reduction: Keep a node in FP32 if it sums more terms.
        opset: Raise the opset to at least this.
        use_standalone_type_inference: Accepted, and not needed.
        calibrate_per_node: The same.
        more: The other keywords of ``autocast.convert``.
    """
    arguments = {name: value for name, value in locals().items() if name not in ("onnx_path", "more")}
    return api.convert(onnx_path, **arguments, **more).to_proto()


def convert_to_f16(
    model: ModelSource,
    low_precision_type: str = "fp16",
    keep_io_types: bool = True,
    op_block_list: Sequence[str] | None = None,
    tensor_block_dict: Mapping[str, Mapping[str, Sequence[int]]] | None = None,
    trt_plugins: Sequence[AnyPath] | None = None,
    use_standalone_type_inference: bool = False,
    opset: int | None = None,
    nodes_to_exclude: Sequence[str] | None = None,
    *,
    target: str | None = None,
) -> ModelProto:
    """Convert from the graph and its weights alone, with no data, no verification and no rescaling.

    Args:
        model: An ``onnx.ModelProto``, which is left unchanged, or a path.
        low_precision_type: "fp16" or "bf16".
        keep_io_types: Leave the model's inputs and outputs in FP32.
        op_block_list: Keep these operator types in FP32.
        tensor_block_dict: Operands to keep in FP32, as ``{op_type: {"inp": [0], "out": [0]}}``.
        trt_plugins: TensorRT plugin libraries.
        use_standalone_type_inference: Accepted, and not needed.
        opset: Raise the opset to at least this.
        nodes_to_exclude: Keep in FP32 the nodes whose names start with a match of these regular expressions.
        target: Whose kernels must exist, as in ``autocast.convert``. For a Q/DQ model in BF16 the default is
            "tensorrt", and otherwise "any".
    """
    options = Options.of(
        low_precision_type=low_precision_type,
        keep_io_types=keep_io_types,
        op_types_to_exclude=op_block_list,
        tensor_block_dict=tensor_block_dict,
        trt_plugins=trt_plugins,
        opset=opset,
        nodes_to_exclude=nodes_to_exclude,
        target=target,
        no_rescale=True,
    )
    plugin_paths(options.trt_plugins)
    with keeping_warnings():
        source = load_original(model)
        if target is None and options.precision == BF16 and any(node.effect in QUANTIZING for node in source.nodes):
            warn("Only TensorRT runs Q/DQ nodes in BF16, so the result goes by its kernels. Pass target= to choose.")
            options = replace(options, target="tensorrt")
        request = Request(source, options, name_of(model), "model", may_run=False)
        converted = convert_model(request).graph
    return to_proto(converted.proto, converted.weights)
