"""The public functions. Keyword arguments are named as the flags are, and ``None`` means the default."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from autocast.base import syntax
from autocast.base.errors import UsageError
from autocast.base.files import AnyPath, check_outputs
from autocast.base.log import keeping_warnings
from autocast.calibration.statistics import Statistics, incomplete_shards
from autocast.flows import files
from autocast.flows.arguments import (
    file_path,
    folder_path,
    input_files,
    is_folder,
    report_paths,
    several,
)
from autocast.flows.calibrate import calibrate_here, calibrate_on_workers
from autocast.flows.result import FolderResult, Result
from autocast.ir.load import ModelSource
from autocast.options import MetricFunction, NodeRule, Options
from autocast.plan import FolderPlan, Plan
from autocast.report.report import Report
from autocast.transforms.prepare.settle import load_original

Texts = str | Sequence[str]
Limits = float | Mapping[str, float] | Texts
Paths = AnyPath | Sequence[AnyPath]
Shapes = Texts | Mapping[str, Sequence[int]]
ValueRanges = Texts | tuple[float, float] | Mapping[str, Sequence[float]]


def convert(
    model: ModelSource,
    calibration_data: Any = None,
    *,
    output_path: AnyPath | None = None,
    low_precision_type: str | None = None,
    keep_io_types: bool = False,
    force_io_types: bool = False,
    tolerance: Limits | None = None,
    atol: Limits | None = None,
    rtol: Limits | None = None,
    metric: MetricFunction | AnyPath | None = None,
    target: str | None = None,
    gpu: str | None = None,
    batch_size: int | None = None,
    fuse: bool = False,
    min_speedup: float | None = None,
    opset: int | None = None,
    nodes_to_exclude: Texts | None = None,
    nodes_to_include: Texts | None = None,
    op_types_to_exclude: Texts | None = None,
    op_types_to_include: Texts | None = None,
    custom_rule: NodeRule | None = None,
    data_max: float | None = None,
    init_max: float | None = None,
    init_conversion_max_bytes: float | None = None,
    max_depth_of_reduction: float | None = None,
    no_rescale: bool = False,
    external_data: bool = False,
    verify_samples: int | None = None,
    verify_on: str | None = None,
    providers: Texts | None = None,
    trt_plugins: Paths | None = None,
    trt_plugins_precision: Texts | None = None,
    check_build: bool = False,
    profile_shapes: Shapes | None = None,
    preprocess: AnyPath | None = None,
    steps: int | None = None,
    state: Texts | Mapping[str, str] | None = None,
    input_shapes: Shapes | None = None,
    val_range: ValueRanges | None = None,
    seed: int | None = None,
    statistics: Statistics | AnyPath | Sequence[Statistics | AnyPath] | None = None,
    plan: Plan | FolderPlan | AnyPath | None = None,
    save_plan: AnyPath | None = None,
    report: Paths | None = None,
    calibrate_per_node: bool = False,
    use_standalone_type_inference: bool = False,
) -> Result:
    """Convert an FP32 model to mixed FP16 or BF16, and verify the result.

    Nothing is written unless ``output_path``, ``save_plan`` or ``report`` is given.

    Args:
        model: A path, or an ``onnx.ModelProto``, which is left unchanged. A folder's models are converted together.
        calibration_data: Samples for the model's inputs: one or several paths, a dict of arrays, an iterable of
            such dicts, or a ``CalibrationDataReader``. Without it, random inputs are used.
        output_path: Where to write the converted model.
        low_precision_type: "fp16" (the default) or "bf16".
        keep_io_types: Leave the model's inputs and outputs in FP32.
        force_io_types: Make the float inputs and outputs 16-bit, or raise ``ToleranceError``.
        tolerance: The error to stay within. The default is 0.01 for FP16, and 0.05 for BF16. A dict gives outputs
            their own, and its key "" stands for the rest.
        atol: Also check each element against this absolute limit, as Polygraphy does. It may be such a dict too.
        rtol: The relative limit of that check.
        metric: Your own error, in place of the built-in one: a function of ``(expected, actual, feed)``, each a dict
            of arrays, or "script.py:function". Its mean over the feeds must be within the tolerance.
        target: Whose kernels and arithmetic count: "any" (the default), "cuda", "tensorrt" or "webgpu".
        gpu: Whose rates and arithmetic count: "t4", "l4", "a100", "h100", "rtx3060", "rtx3090" or "rtx4090", which
            is the default and has the least accurate arithmetic.
        batch_size: The size of a free batch axis in use. It sets the prices, the estimate and ``--optShapes``.
        fuse: Also fuse attention, skip norms and the like into ONNX Runtime's own operators. It needs the extra "fuse",
            and the target "cuda" or "webgpu".
        min_speedup: Raise ``SpeedupError`` if the estimated speed-up is less on any of the target's runtimes.
        opset: Raise the opset to at least this.
        nodes_to_exclude: Keep in FP32 the nodes whose names start with a match of these regular expressions.
        nodes_to_include: Force such nodes to 16 bits. Include beats exclude.
        op_types_to_exclude: Keep these operator types in FP32.
        op_types_to_include: Force these operator types to 16 bits.
        custom_rule: An object whose ``check(node)`` says whether an ``onnx.NodeProto`` must stay in FP32.
        data_max: Keep a node in FP32 if an activation is larger. The default comes from the format.
        init_max: The same for weights.
        init_conversion_max_bytes: Store larger weights in FP32, and cast them at run time.
        max_depth_of_reduction: Keep a node in FP32 if it sums more terms.
        no_rescale: Never scale weights by powers of two, nor fold constants and batch norms into them.
        external_data: Write the weights to a file of their own, as is always done above 2 GB.
        verify_samples: The most feeds to verify on. By default a budget of work decides; 0 skips verification.
        verify_on: A real device to verify on, in place of emulation: "cuda[:N]", "trt", "dml[:N]" or "webgpu".
        providers: Where the FP32 model runs: "cpu" (the default), "cuda[:N]", "trt", "dml[:N]" or "webgpu".
        trt_plugins: TensorRT plugin libraries.
        trt_plugins_precision: The types of plugins, such as "Op:fp16" or "Op:[fp16,fp32]:[fp16]".
        check_build: Build the result with TensorRT, and keep in FP32 the nodes that it refuses.
        profile_shapes: Shapes that the TensorRT profile must also cover, such as ``{"ids": [1, 512]}``.
        preprocess: Takes JPEG and PNG files as data: "imagenet", "yolo", "raw" or a preprocessor_config.json.
        steps: How many tokens a language model adds to each prompt, where the data has no cache. The default is 8.
        state: Outputs that are fed back, where they are not found: "OUTPUT:INPUT", or a dict of them.
        input_shapes: Shapes of random inputs, images and first states, such as ``{"image": [1, 3, 224, 224]}``.
        val_range: Ranges of random inputs: one pair for all, or a dict of pairs.
        seed: The seed of random inputs and random operators.
        statistics: Results of ``calibrate``, or their paths, to use in place of calibration.
        plan: A ``Plan``, or its path, to replay.
        save_plan: Where to write the plan.
        report: Where to write the report: one or several .json or .html files.
        calibrate_per_node: Accepted for compatibility with ModelOpt, and not needed.
        use_standalone_type_inference: The same.

    Returns:
        The converted model, with its plan and its report.

    Raises:
        ToleranceError: The options rule out every model that is within the tolerance.
        SpeedupError: The result gains less than ``min_speedup``. After either, only the report is written.
        AutocastError: The model, the data or an argument is wrong. The subclass says which.
    """
    options = Options.among(locals())
    outputs = files.Destinations(output_path, save_plan, report_paths(report))
    if not is_folder(model):
        return files.convert_one(model, calibration_data, options, outputs, plan, several(statistics))
    if several(statistics):
        raise UsageError("--statistics belongs to one model, so a folder does not take it.")
    return files.convert_all(Path(model), calibration_data, options, outputs, plan)


def calibrate(
    model: ModelSource,
    calibration_data: Any = None,
    *,
    output_path: AnyPath | None = None,
    providers: Texts | None = None,
    trt_plugins: Paths | None = None,
    preprocess: AnyPath | None = None,
    steps: int | None = None,
    state: Texts | Mapping[str, str] | None = None,
    input_shapes: Shapes | None = None,
    val_range: ValueRanges | None = None,
    seed: int | None = None,
    shard: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Statistics:
    """Measure the range of every tensor, for the ``statistics`` of ``convert``.

    Args:
        model: A path, or an ``onnx.ModelProto``.
        calibration_data: Samples for the model's inputs: one or several paths, a dict of arrays, an iterable of
            such dicts, or a ``CalibrationDataReader``. Without it, random inputs are used.
        output_path: Where to write the statistics.
        providers: Where the FP32 model runs: "cpu" (the default), "cuda[:N]", "trt", "dml[:N]" or "webgpu".
        trt_plugins: TensorRT plugin libraries.
        preprocess: Takes JPEG and PNG files as data: "imagenet", "yolo", "raw" or a preprocessor_config.json.
        steps: How many tokens a language model adds to each prompt, where the data has no cache. The default is 8.
        state: Outputs that are fed back, where they are not found: "OUTPUT:INPUT", or a dict of them.
        input_shapes: Shapes of random inputs, images and first states, such as ``{"image": [1, 3, 224, 224]}``.
        val_range: Ranges of random inputs: one pair for all, or a dict of pairs.
        seed: The seed of random inputs and random operators.
        shard: "I/N" takes every N-th feed, from the I-th, counted from 0.
        workers: Start this many local Dask workers, one for each GPU.
        scheduler: Use the workers of the Dask scheduler at this address.
    """
    options = Options.among(locals())
    first, step = (0, 1) if shard is None else syntax.parse_shard(str(shard))
    graph = load_original(model)
    if output_path is not None:
        check_outputs([file_path(output_path, "output_path")], input_files(model, graph, calibration_data))

    if workers is None and scheduler is None:
        statistics = calibrate_here(graph, calibration_data, options, first, step)
    else:
        statistics = calibrate_on_workers(model, calibration_data, options, first, step, workers, scheduler)
    statistics = replace(statistics, shards=incomplete_shards([(first, step)]))
    if output_path is not None:
        statistics.save(output_path)
    return statistics


def compare(
    original: ModelSource,
    converted: ModelSource | Result,
    calibration_data: Any = None,
    *,
    tolerance: Limits | None = None,
    atol: Limits | None = None,
    rtol: Limits | None = None,
    metric: MetricFunction | AnyPath | None = None,
    target: str | None = None,
    gpu: str | None = None,
    batch_size: int | None = None,
    verify_samples: int | None = None,
    verify_on: str | None = None,
    providers: Texts | None = None,
    trt_plugins: Paths | None = None,
    preprocess: AnyPath | None = None,
    steps: int | None = None,
    state: Texts | Mapping[str, str] | None = None,
    input_shapes: Shapes | None = None,
    val_range: ValueRanges | None = None,
    seed: int | None = None,
    report: Paths | None = None,
) -> Report:
    """Judge any converter's FP16 or BF16 model against its original.

    Args:
        original: The FP32 model, as a path or an ``onnx.ModelProto``; or a folder of them.
        converted: The model to judge, in the same forms or as a ``Result``.
        calibration_data: Samples for the model's inputs: one or several paths, a dict of arrays, an iterable of
            such dicts, or a ``CalibrationDataReader``. Without it, random inputs are used.
        tolerance: The error to stay within. The default is 0.01 for FP16, and 0.05 for BF16. A dict gives outputs
            their own, and its key "" stands for the rest.
        atol: Also check each element against this absolute limit, as Polygraphy does. It may be such a dict too.
        rtol: The relative limit of that check.
        metric: Your own error, in place of the built-in one: a function of ``(expected, actual, feed)``, each a dict
            of arrays, or "script.py:function". Its mean over the feeds must be within the tolerance.
        target: Whose arithmetic is emulated: "any" (the default), "cuda", "tensorrt" or "webgpu".
        gpu: Whose rates and arithmetic count: "t4", "l4", "a100", "h100", "rtx3060", "rtx3090" or "rtx4090", which
            is the default and has the least accurate arithmetic.
        batch_size: The size of a free batch axis in use, for the estimate.
        verify_samples: The most feeds to verify on. By default a budget of work decides.
        verify_on: A real device to verify on, in place of emulation: "cuda[:N]", "trt", "dml[:N]" or "webgpu".
        providers: Where the FP32 model runs: "cpu" (the default), "cuda[:N]", "trt", "dml[:N]" or "webgpu".
        trt_plugins: TensorRT plugin libraries.
        preprocess: Takes JPEG and PNG files as data: "imagenet", "yolo", "raw" or a preprocessor_config.json.
        steps: How many tokens a language model adds to each prompt, where the data has no cache. The default is 8.
        state: Outputs that are fed back, where they are not found: "OUTPUT:INPUT", or a dict of them.
        input_shapes: Shapes of random inputs, images and first states, such as ``{"image": [1, 3, 224, 224]}``.
        val_range: Ranges of random inputs: one pair for all, or a dict of pairs.
        seed: The seed of random inputs and random operators.
        report: Where to write the report: one or several .json or .html files.

    Returns:
        The report, whose ``passed`` is the verdict.
    """
    options = Options.among(locals())
    if options.verify_samples == 0:
        raise UsageError("--verify_samples 0 would compare nothing. Give 1 or more.")
    reports = report_paths(report)
    if is_folder(original) != (is_folder(converted) or isinstance(converted, FolderResult)):
        raise UsageError("Compare two models or two folders, not one of each.")

    with keeping_warnings():
        if is_folder(original):
            result = files.compare_all(Path(original), converted, calibration_data, options, reports)
        else:
            result = files.compare_one(original, converted, calibration_data, options, reports)
    for path in reports:
        result.save(path)
    return result


def emulate(
    model: ModelSource | Result,
    output_path: AnyPath | None = None,
    *,
    target: str | None = None,
    gpu: str | None = None,
) -> ModelProto | None:
    """Make an ordinary ONNX model that has a result's interface, and rounds as the target does on any CPU.

    Args:
        model: Any converter's result, as a path, an ``onnx.ModelProto`` or a ``Result``; or a folder of them.
        output_path: Where to write the model, or the folder.
        target: Whose arithmetic is emulated: "any" (the default), "cuda", "tensorrt" or "webgpu".
        gpu: Whose rates and arithmetic count: "t4", "l4", "a100", "h100", "rtx3060", "rtx3090" or "rtx4090", which
            is the default and has the least accurate arithmetic.

    Returns:
        The emulated model, unless it was written to ``output_path``.
    """
    options = Options.among(locals())
    if is_folder(model):
        files.emulate_all(Path(model), folder_path(output_path), options)
        return None
    return files.emulate_one(model, output_path, options)
