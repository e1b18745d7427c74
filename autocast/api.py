"""The public functions. Keyword arguments are named as the flags are, and ``None`` means the default."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autocast import cluster, comparison, pipeline
from autocast.base import syntax
from autocast.base.errors import UsageError, listing
from autocast.base.files import AnyPath, check_outputs, default_output
from autocast.base.log import keeping_warnings, warn
from autocast.calibration import calibrate as calibration
from autocast.calibration.statistics import Statistics, left_over
from autocast.data.objects import named_paths
from autocast.data.paths import files_at
from autocast.ir import save
from autocast.ir.graph import Graph
from autocast.ir.load import ModelSource, name_of
from autocast.options import OPTION_NAMES, NodeRule, Options
from autocast.plan import Plan
from autocast.report.report import Report, check_suffix
from autocast.result import Result
from autocast.runtime.providers import select
from autocast.transforms.normalize import load_graph
from autocast.verify.reference import Reference

Texts = str | Sequence[str]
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
    tolerance: float | None = None,
    target: str | None = None,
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
    input_shapes: Shapes | None = None,
    val_range: ValueRanges | None = None,
    seed: int | None = None,
    statistics: Statistics | AnyPath | Sequence[Statistics | AnyPath] | None = None,
    plan: Plan | AnyPath | None = None,
    save_plan: AnyPath | None = None,
    report: Paths | None = None,
    calibrate_per_node: bool = False,
    use_standalone_type_inference: bool = False,
) -> Result:
    """Convert a model, given as a path or an ``onnx.ModelProto``, and verify the result.

    Nothing is written unless ``output_path``, ``save_plan`` or ``report`` is given. The last two
    arguments are ModelOpt's workarounds, which are accepted and not needed.
    """
    options = _options(locals())
    stored_files = [item for item in (plan, *_several(statistics)) if isinstance(item, str | os.PathLike)]
    if plan is not None:
        plan = plan if isinstance(plan, Plan) else Plan.load(_path(plan, "plan"))
        options = plan.applied_to(options)
    with keeping_warnings():
        source = load_graph(model)
        inputs = [*_input_files(model, source, calibration_data), *map(Path, stored_files)]
        outputs = [_path(path, "an output") for path in (output_path, save_plan) if path is not None]
        if output_path is not None and (options.external_data or save.is_too_large(source.proto, source.weights)):
            outputs.append(save.data_path(Path(output_path)))
        check_outputs([*outputs, *_reports(report)], inputs)
        named = output_path or default_output(
            model if isinstance(model, str | os.PathLike) else "model", options.precision.name
        )
        request = pipeline.Request(
            source, options, name_of(model), os.fspath(named), calibration_data, _statistics(statistics), plan
        )
        result = Result(*pipeline.convert(request), inputs)
    if output_path is not None:
        result.save(output_path)
    if save_plan is not None:
        result.plan.save(save_plan)
    for path in _reports(report):
        result.report.save(path)
    return result


def calibrate(
    model: ModelSource,
    calibration_data: Any = None,
    *,
    output_path: AnyPath | None = None,
    providers: Texts | None = None,
    trt_plugins: Paths | None = None,
    input_shapes: Shapes | None = None,
    val_range: ValueRanges | None = None,
    seed: int | None = None,
    shard: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Statistics:
    """Measure the range of every tensor. ``shard="I/N"`` takes every N-th feed, from the I-th."""
    options = _options(locals())
    first, step = syntax.parse_shard(str(shard)) if shard is not None else (0, 1)
    graph = load_graph(model)
    if output_path is not None:
        check_outputs([_path(output_path, "output_path")], _input_files(model, graph, calibration_data))
    if workers is None and scheduler is None:
        statistics = _calibrate_share(graph, calibration_data, options, first, step)
    else:
        paths = [os.path.abspath(path) for path in named_paths(calibration_data)]
        if not paths or not isinstance(model, str | os.PathLike):
            raise UsageError("Workers get paths, never arrays. Give the model and the calibration data as files.")
        with cluster.connect(workers, scheduler, needs_gpu=options.needs_gpu) as pool:
            count = pool.size(options.needs_gpu)
            shares = [(os.path.abspath(model), paths, options, first + i * step, step * count) for i in range(count)]
            statistics = Statistics.merge(*pool.results(_calibrate_share, shares, options.needs_gpu))
    statistics = replace(statistics, shards=left_over([(first, step)]))
    if output_path is not None:
        statistics.save(output_path)
    return statistics


def _calibrate_share(model: Graph | str, data: Any, options: Options, first: int, step: int) -> Statistics:
    graph = load_graph(model) if isinstance(model, str) else model
    backend = select(options.reference_providers, options.trt_plugins)
    feeds = pipeline.open_feeds(graph, data, options)
    share = range(first, len(feeds), step)
    return calibration.calibrate(
        Reference(graph, feeds, backend, options.seed), share, model=calibration.fingerprint(graph)
    )


def compare(
    original: ModelSource,
    converted: ModelSource | Result,
    calibration_data: Any = None,
    *,
    tolerance: float | None = None,
    verify_samples: int | None = None,
    verify_on: str | None = None,
    providers: Texts | None = None,
    trt_plugins: Paths | None = None,
    input_shapes: Shapes | None = None,
    val_range: ValueRanges | None = None,
    seed: int | None = None,
    report: Paths | None = None,
) -> Report:
    """Judge any converter's FP16 or BF16 model against its original. Read ``passed`` for the verdict."""
    options = _options(locals())
    if not options.verify_samples:
        raise UsageError("--verify_samples 0 would compare nothing. Give 1 or more.")
    converted = converted.to_proto() if isinstance(converted, Result) else converted
    with keeping_warnings():
        source, candidate = load_graph(original), load_graph(converted)
        inputs = [*_input_files(original, source, calibration_data), *_input_files(converted, candidate, None)]
        check_outputs(_reports(report), inputs)
        request = pipeline.Request(source, options, name_of(original), name_of(converted), calibration_data)
        verdict = comparison.compare(request, candidate)
    for path in _reports(report):
        verdict.save(path)
    return verdict


def _options(arguments: Mapping[str, Any]) -> Options:
    return Options.of(**{name: value for name, value in arguments.items() if name in OPTION_NAMES})


def _several(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _path(given: object, name: str) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise UsageError(f"The path of {name} cannot be {given!r:.60}.")
    if os.fspath(given).endswith(("/", os.sep)):
        raise UsageError(f"{given}: this names a folder. Give the name of a file.")
    return Path(given)


def _reports(given: Paths | None) -> list[Path]:
    for path in (paths := [_path(item, "a report") for item in _several(given)]):
        check_suffix(path)
    return paths


def _statistics(given: Any) -> Statistics | None:
    parts = [p if isinstance(p, Statistics) else Statistics.load(_path(p, "statistics")) for p in _several(given)]
    merged = Statistics.merge(*parts) if parts else None
    if merged is not None and not merged.feeds:
        raise UsageError(f"{merged.origin} covers no feed. Give the statistics of the other shards too.")
    if merged is not None and merged.shards:
        left = listing(f"{first}/{step}" for first, step in merged.shards)
        warn(f"The statistics are not of whole runs: {left} is left over. Is a shard missing, or given twice?")
    return merged


def _input_files(model: ModelSource, graph: Graph, data: Any) -> list[Path]:
    """Every file that is read, none of which may be overwritten."""
    own = [Path(model)] if isinstance(model, str | os.PathLike) else []
    return [*own, *graph.weights.files, *(file for text in named_paths(data) for file in files_at(text))]
