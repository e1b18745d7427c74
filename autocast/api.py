"""The public functions. Keyword arguments are named as the flags are, and ``None`` means the default.

Each function checks its arguments, and that its outputs can be written, before any slow work starts.
It writes its files last. The work itself is in ``conversion.py``, ``comparison.py``, ``measure.py`` and ``apps/``.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

from onnx import ModelProto

from autocast import parsing
from autocast.apps.folder_files import Contents, check_folder, documents_within, write_folder
from autocast.apps.folders import compare_folders, convert_folder, paired_parts
from autocast.calibration.statistics import Statistics, incomplete_shards
from autocast.comparison import compare_models, emulated_model
from autocast.config import MetricFunction, NodeRule, Options
from autocast.conversion import convert_model
from autocast.data.processors import settings_files
from autocast.data.sources import data_files
from autocast.errors import AutocastError, UsageError, listing
from autocast.files import AnyPath, check_outputs, default_output, require_room
from autocast.graph import save
from autocast.graph.graph import Graph
from autocast.graph.load import ModelSource, name_of
from autocast.graph.save import data_path
from autocast.log import keeping_warnings, warn
from autocast.measure import Request, calibrate_here, calibrate_on_workers
from autocast.passes.retype import load_original
from autocast.plan import FolderPlan, Plan
from autocast.report import Report, check_suffix
from autocast.result import FolderResult, Result, converted_graph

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
        metric: Another error than the built-in one: "top1", "cosine", "ranking", "log_mel", "script.py:function", or
            a function of ``(expected, actual, feed)``, each a dict of arrays. Its mean over the feeds is judged.
        target: The runtime that will run the result: "tensorrt", "cuda", "webgpu" or "any" (the default).
            "cpu" stores the weights in 16 bits, and computes in FP32.
        gpu: The GPU that will run the result: "t4", "l4", "a100", "h100", "rtx3060", "rtx3090" or "rtx4090", which
            is the default and has the least accurate arithmetic.
        batch_size: The batch size that you will run. It affects the plan, the estimate and ``--optShapes``.
        fuse: Also fuse attention, skip norms and the like into ONNX Runtime's own operators. It needs the extra "fuse",
            and the target "cuda" or "webgpu".
        min_speedup: Raise ``SpeedupError`` if the estimated speed-up is less on any of the target's runtimes.
        opset: Raise the opset to at least this.
        nodes_to_exclude: Keep in FP32 the nodes whose names start with a match of these regular expressions.
        nodes_to_include: Force such nodes to 16 bits. This overrides an exclusion.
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
        preprocess: The folder of the model's processor or tokenizer, or for images "imagenet", "yolo" or "raw".
        steps: How many tokens a language model adds to each prompt, where the data has no cache. The default is 8.
        state: Outputs that are fed back, where they are not found: "OUTPUT:INPUT", or a dict of them.
        input_shapes: Shapes of random inputs, images and first states, such as ``{"image": [1, 3, 224, 224]}``.
        val_range: Ranges of random inputs: one pair for all, or a dict of pairs.
        seed: The seed of random inputs and random operators.
        statistics: Results of ``calibrate``, or their paths, to use in place of calibration.
        plan: A ``Plan``, or its path, to replay.
        save_plan: Where to write the plan.
        report: Where to write the report: one or several .json, .html or .md files.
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
    reports = _report_paths(report)
    documents = reports if save_plan is None else [_file_path(save_plan, "an output"), *reports]
    statistics = _several(statistics)
    with keeping_warnings():
        if not _is_folder(model):
            result, refusal = _convert_model(model, calibration_data, options, output_path, documents, plan, statistics)
        elif statistics:
            raise UsageError("--statistics belongs to one model, so a folder does not take it.")
        else:
            result, refusal = _convert_folder(Path(model), calibration_data, options, output_path, documents, plan)

    if save_plan is not None and refusal is None:
        result.plan.save(save_plan)
    for path in reports:
        result.report.save(path)
    if refusal is not None:
        refusal.report = result.report
        raise refusal
    return result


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
        preprocess: The folder of the model's processor or tokenizer, or for images "imagenet", "yolo" or "raw".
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
    first, step = (0, 1) if shard is None else parsing.parse_shard(str(shard))
    graph = load_original(model)
    if output_path is not None:
        check_outputs([_file_path(output_path, "output_path")], _input_files(model, graph, calibration_data))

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
        metric: Another error than the built-in one: "top1", "cosine", "ranking", "log_mel", "script.py:function", or
            a function of ``(expected, actual, feed)``, each a dict of arrays. Its mean over the feeds is judged.
        target: The runtime to emulate: "tensorrt", "cuda", "webgpu" or "any" (the default).
        gpu: The GPU that will run the result: "t4", "l4", "a100", "h100", "rtx3060", "rtx3090" or "rtx4090", which
            is the default and has the least accurate arithmetic.
        batch_size: The batch size that you will run, for the estimate.
        verify_samples: The most feeds to verify on. By default a budget of work decides.
        verify_on: A real device to verify on, in place of emulation: "cuda[:N]", "trt", "dml[:N]" or "webgpu".
        providers: Where the FP32 model runs: "cpu" (the default), "cuda[:N]", "trt", "dml[:N]" or "webgpu".
        trt_plugins: TensorRT plugin libraries.
        preprocess: The folder of the model's processor or tokenizer, or for images "imagenet", "yolo" or "raw".
        steps: How many tokens a language model adds to each prompt, where the data has no cache. The default is 8.
        state: Outputs that are fed back, where they are not found: "OUTPUT:INPUT", or a dict of them.
        input_shapes: Shapes of random inputs, images and first states, such as ``{"image": [1, 3, 224, 224]}``.
        val_range: Ranges of random inputs: one pair for all, or a dict of pairs.
        seed: The seed of random inputs and random operators.
        report: Where to write the report: one or several .json, .html or .md files.

    Returns:
        The report, whose ``passed`` is the verdict.
    """
    options = Options.among(locals())
    if options.verify_samples == 0:
        raise UsageError("--verify_samples 0 would compare nothing. Give 1 or more.")
    reports = _report_paths(report)
    if _is_folder(original) != (_is_folder(converted) or isinstance(converted, FolderResult)):
        raise UsageError("Compare two models or two folders, not one of each.")

    with keeping_warnings():
        if _is_folder(original):
            result = _compare_folder(Path(original), converted, calibration_data, options, reports)
        else:
            result = _compare_model(original, converted, calibration_data, options, reports)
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
        target: The runtime to emulate: "tensorrt", "cuda", "webgpu" or "any" (the default).
        gpu: The GPU that will run the result: "t4", "l4", "a100", "h100", "rtx3060", "rtx3090" or "rtx4090", which
            is the default and has the least accurate arithmetic.

    Returns:
        The emulated model, unless it was written to ``output_path``.
    """
    options = Options.among(locals())
    if _is_folder(model):
        output, contents = _folder_path(output_path), Contents.read(Path(model))
        check_folder(contents, output)
        models = {name: emulated_model(graph, name, options) for name, graph in contents.models.items()}
        write_folder(contents, models, output, external_data=False)
        return None

    converted, name = converted_graph(model)
    emulated = emulated_model(converted, name, options)
    if output_path is None:
        return save.to_proto(emulated.proto, emulated.weights)
    written = _files_of(output_path, emulated, external_data=False)
    check_outputs(written, _input_files(model, converted))
    save.save(emulated.proto, emulated.weights, written[0], external_data=False)
    return None


# One model, or a folder of them.


def _convert_model(
    model: ModelSource,
    data: Any,
    options: Options,
    output_path: AnyPath | None,
    documents: list[Path],
    given_plan: object,
    statistics: list[Any],
) -> tuple[Result, AutocastError | None]:
    """Convert one model, and write it unless it is refused. ``documents`` are the plan and the reports to come."""
    plan = given_plan
    if plan is not None:
        plan = plan if isinstance(plan, Plan) else Plan.load(_file_path(plan, "plan"))
        options = plan.applied_to(options)
    source = load_original(model)
    inputs = [*_input_files(model, source, data), *_paths_among(given_plan, *statistics)]
    written = [] if output_path is None else _files_of(output_path, source, options.external_data)
    check_outputs([*written, *documents], inputs)
    if written:
        size = save.weight_bytes(source.proto, source.weights) / 2
        require_room(written[0].parent, size, "the result", "Choose another --output_path.")

    source_path = model if isinstance(model, str | os.PathLike) else "model"
    output_name = os.fspath(output_path or default_output(source_path, options.precision.name))
    request = Request(source, options, name_of(model), output_name, data, _merged_statistics(statistics), plan)
    conversion = convert_model(request)
    result = Result(conversion, inputs)
    if output_path is not None and conversion.refusal is None:
        result.save(output_path)
    return result, conversion.refusal


def _convert_folder(
    folder: Path, data: Any, options: Options, output_path: AnyPath | None, documents: list[Path], given_plan: object
) -> tuple[Result, AutocastError | None]:
    """Convert a folder's models, and write them unless they are refused."""
    plan = given_plan
    if plan is not None and not isinstance(plan, FolderPlan):
        plan = FolderPlan.load(_file_path(plan, "a folder's plan"))
    precision = (plan.options if plan else options).precision
    output = default_output(folder, precision.name) if output_path is None else _folder_path(output_path)
    contents = Contents.read(folder)
    inputs = [*contents.files, *data_files(data), *_paths_among(given_plan)]
    inputs += [] if options.preprocess is None else settings_files(options.preprocess)
    in_a_new_folder = []
    if output_path is not None:
        check_folder(contents, output, documents)
        in_a_new_folder = [path for path in documents_within(output, documents) if not path.parent.exists()]
    check_outputs([path for path in documents if path not in in_a_new_folder], inputs)

    conversion = convert_folder(contents, data, options, output, plan)
    if output_path is not None and conversion.refusal is None:
        write_folder(contents, conversion.models, output, options.external_data, documents)
    return FolderResult(contents, conversion, options.external_data), conversion.refusal


def _compare_model(
    original: ModelSource, converted: ModelSource | Result, data: Any, options: Options, reports: list[Path]
) -> Report:
    source = load_original(original)
    candidate, name = converted_graph(converted)
    check_outputs(reports, [*_input_files(original, source, data), *_input_files(converted, candidate)])
    return Report(compare_models(Request(source, options, name_of(original), name, data), candidate))


def _compare_folder(original: Path, converted: object, data: Any, options: Options, reports: list[Path]) -> Report:
    contents = Contents.read(original)
    folder = Path(converted) if _is_folder(converted) else Path("the result")
    results = converted._models if isinstance(converted, FolderResult) else paired_parts(contents, folder)
    counterparts = [folder / name for name in (*results, *contents.others)]
    check_outputs(reports, [*contents.files, *counterparts, *data_files(data)])
    return Report(compare_folders(contents, folder, results, data, options))


def _files_of(output: AnyPath, graph: Graph, external_data: bool) -> list[Path]:
    """Return the path of the model, and that of its data file if it may need one."""
    path = _file_path(output, "an output")
    return [path, data_path(path)] if external_data or save.is_too_large(graph.proto, graph.weights) else [path]


# Arguments that name files.


def _several(given: Any) -> list[Any]:
    """Return a list, for an argument that may be ``None``, one value or many."""
    if given is None:
        return []
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [given]


def _paths_among(*given: object) -> list[Path]:
    return [Path(item) for item in given if isinstance(item, str | os.PathLike)]


def _file_path(given: object, noun: str) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise UsageError(f"The path of {noun} cannot be {given!r:.60}.")
    if os.fspath(given).endswith(("/", os.sep)):
        raise UsageError(f"{given}: this names a folder. Give the name of a file.")
    return Path(given)


def _is_folder(model: object) -> TypeGuard[AnyPath]:
    return isinstance(model, str | os.PathLike) and os.path.isdir(model)


def _folder_path(given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise UsageError(f"A folder of models needs an output_path that names a folder, not {given!r:.60}.")
    if Path(given).suffix.lower() == ".onnx":
        raise UsageError(
            f"{given}: a folder of models gives a folder. Name one, or give a single .onnx file as the model."
        )
    return Path(given)


def _report_paths(given: Any) -> list[Path]:
    paths = [_file_path(item, "a report") for item in _several(given)]
    for path in paths:
        check_suffix(path)
    return paths


def _merged_statistics(given: list[Any]) -> Statistics | None:
    parts = []
    for part in given:
        parts.append(part if isinstance(part, Statistics) else Statistics.load(_file_path(part, "statistics")))
    if not parts:
        return None
    merged = Statistics.merge(*parts)
    if not merged.feeds:
        raise UsageError(f"{merged.origin} covers no feed. Give the statistics of the other shards too.")
    if merged.shards:
        shards = listing(f"{first}/{step}" for first, step in merged.shards)
        warn(f"The statistics are not of whole runs: {shards} is left over. Is a shard missing, or given twice?")
    return merged


def _input_files(model: object, graph: Graph, data: Any = None) -> list[Path]:
    """Return every file of a model and of its data. No output may overwrite one of them."""
    return [*_paths_among(model), *graph.weights.files, *data_files(data)]
