"""The flow that compares two folders on data, part by part."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from autocast.apps.folder_files import Contents
from autocast.apps.folder_parts import (
    FolderData,
    Part,
    ends_to_widen,
    find_links,
    folder_report,
    requests_for,
    work_on_each,
)
from autocast.comparison import compare_models
from autocast.config import Options
from autocast.conversion import Conversion, convert_model, report_of, too_slow, with_report
from autocast.data.sources import reusable
from autocast.errors import ModelError, ToleranceError, UsageError, listing
from autocast.graph.graph import Graph
from autocast.log import keeping_warnings, logger
from autocast.measure import Request
from autocast.passes.normalize import load_graph
from autocast.plan import FolderPlan
from autocast.report.report import Report
from autocast.runtime.providers import select

# Converts the models of a folder, which are called its parts.
#
# Each part is converted alone. Where an output of one part feeds another and the two ends got different types, the
# 16-bit end's part is converted again with that end in FP32. Refusals come last, so that their report holds every part.

_WITHOUT_DATA = "is converted by the rules alone, and is not verified"


class FolderConversion(NamedTuple):
    models: Mapping[str, Graph]
    plan: FolderPlan
    report: Report


class _Refusal(NamedTuple):
    """A part that cannot meet its tolerance."""

    message: str
    report: Report


_Parts = Mapping[str, Part[Conversion | _Refusal]]


def convert_folder(
    contents: Contents, data: Any, options: Options, output: Path, plan: FolderPlan | None
) -> FolderConversion:
    originals = contents.models
    shared = FolderData(reusable(data), originals, select(options.reference_providers, options.trt_plugins))
    requests = requests_for(contents, replace(options, min_speedup=None), output)  # it is for the whole folder
    if plan is not None:
        requests = _replaying(requests, plan)
    without_data = _WITHOUT_DATA if plan is None else "is not verified"
    parts = work_on_each(requests, shared, lambda _, request: _attempt(request), without_data)
    links = find_links(originals, shared.links(), shared.recorded) if plan is None else list(shared.links())

    while not _refusals(parts):
        pins = ends_to_widen(links, originals, _graphs(parts))
        if not pins:
            break
        for name, reasons in pins.items():
            request = parts[name].request
            if plan is not None:
                raise UsageError(f"{name}: the plan leaves '{min(reasons)}' in 16 bits, but {min(reasons.items())[1]}.")
            if reasons.keys() <= request.fp32_interface.keys():
                raise UsageError(f"{name}: '{min(reasons)}' cannot be FP32 as its other end is. Give --keep_io_types.")
            logger.info("Converting %s again, with %s in FP32.", name, listing(reasons, 2))
            request = replace(request, fp32_interface={**request.fp32_interface, **reasons})
            with keeping_warnings():
                parts[name] = Part(request, _attempt(request), parts[name].borrowed_from)

    report = folder_report(contents.folder, output, shared, parts, lambda outcome: outcome.report)
    refused = _refusals(parts)
    if refused:
        raise with_report(ToleranceError(" ".join(refused)), report)
    refusal = None if options.min_speedup is None else too_slow(report, options.min_speedup)
    if refusal is not None:
        raise with_report(refusal, report)
    plans = FolderPlan({name: conversion.plan for name, conversion in _conversions(parts).items()})
    return FolderConversion(_graphs(parts), plans, report)


def _attempt(request: Request) -> Conversion | _Refusal:
    try:
        return convert_model(request)
    except ToleranceError as error:
        return _Refusal(str(error), report_of(error))


def _replaying(requests: Mapping[str, Request], plan: FolderPlan) -> dict[str, Request]:
    if requests.keys() != plan.parts.keys():
        raise UsageError(f"The plan is for {listing(plan.parts)}, but the folder holds {listing(requests)}.")
    return {
        name: replace(request, plan=plan.parts[name], options=plan.parts[name].applied_to(request.options))
        for name, request in requests.items()
    }


def _refusals(parts: _Parts) -> list[str]:
    """Return a message for each part that was refused."""
    return [f"{name}: {part.outcome.message}" for name, part in parts.items() if isinstance(part.outcome, _Refusal)]


def _conversions(parts: _Parts) -> dict[str, Conversion]:
    return {name: part.outcome for name, part in parts.items() if isinstance(part.outcome, Conversion)}


def _graphs(parts: _Parts) -> dict[str, Graph]:
    return {name: conversion.graph for name, conversion in _conversions(parts).items()}


# The flow that compares two folders on data, part by part.


def paired_parts(original: Contents, converted: Path) -> dict[str, Graph]:
    """The counterpart of each original."""
    lacking = [name for name in original.models if not (converted / name).is_file()]
    if lacking:
        raise ModelError(f"{converted} lacks {listing(lacking)}. Compare a folder with its own conversion.")
    return {name: load_graph(converted / name) for name in original.models}


def compare_folders(
    original: Contents, converted: Path, results: Mapping[str, Graph], data: Any, options: Options
) -> Report:
    shared = FolderData(reusable(data), original.models, select(options.reference_providers, options.trt_plugins))
    requests = requests_for(original, options, converted)
    parts = work_on_each(requests, shared, lambda name, own: compare_models(own, results[name]), "is not verified")
    return folder_report(original.folder, converted, shared, parts, lambda report: report)
