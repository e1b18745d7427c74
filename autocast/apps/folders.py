"""Converts or compares the models of one folder, such as the encoder and the decoder of an export.

Each model is called a part, and is converted alone. An output of one part may be an input of another, and then both
ends need the same type. If they got different types, the part with the 16-bit end is converted again, with that end in
FP32. A part that is refused does not stop the others, so that the report holds every part.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from autocast.apps.folder_files import Contents
from autocast.apps.folder_parts import (
    FolderData,
    ends_to_widen,
    find_links,
    requests_for,
)
from autocast.comparison import compare_models
from autocast.config import Options
from autocast.conversion import convert_model
from autocast.errors import AutocastError, ModelError, ToleranceError, UsageError, listing
from autocast.graph.graph import Graph
from autocast.log import keeping_warnings, logger
from autocast.measure import Request
from autocast.passes.normalize import load_graph
from autocast.plan import FolderPlan
from autocast.report.advice import too_slow
from autocast.report.schema import FolderRecord


class FolderConversion(NamedTuple):
    models: Mapping[str, Graph]
    plan: FolderPlan
    record: FolderRecord
    refusal: AutocastError | None  # why the models must not be given to the user


def convert_folder(
    contents: Contents, data: Any, options: Options, output: Path, plan: FolderPlan | None
) -> FolderConversion:
    """Convert every model of the folder. Nothing is written: ``output`` only names the results in the report."""
    originals = contents.models
    shared = FolderData(data, originals, options)
    requests = requests_for(contents, replace(options, min_speedup=None), output)  # that flag is for the whole folder
    if plan is not None:
        requests = _replaying(requests, plan)
    without_data = "is converted by the rules alone, and is not verified" if plan is None else "is not verified"
    parts = shared.work_on_each(requests, lambda _, request: convert_model(request), without_data)
    links = find_links(originals, shared.links(), shared.recorded) if plan is None else list(shared.links())

    while True:
        graphs = {name: part.graph for name, part in parts.items()}
        refusals = [f"{name}: {part.refusal}" for name, part in parts.items() if part.refusal]
        pins = {} if refusals else ends_to_widen(links, originals, graphs)
        if not pins:
            break
        for name, reasons in pins.items():
            request = requests[name]
            if plan is not None:
                raise UsageError(f"{name}: the plan leaves '{min(reasons)}' in 16 bits, but {min(reasons.items())[1]}.")
            if reasons.keys() <= request.fp32_interface.keys():
                raise UsageError(f"{name}: '{min(reasons)}' cannot be FP32 as its other end is. Give --keep_io_types.")
            logger.info("Converting %s again, with %s in FP32.", name, listing(reasons, 2))
            requests[name] = replace(request, fp32_interface={**request.fp32_interface, **reasons})
            with keeping_warnings():
                parts[name] = convert_model(requests[name])

    record = shared.record(contents.folder, output, {name: part.record for name, part in parts.items()})
    refusal = ToleranceError(" ".join(refusals)) if refusals else too_slow(record, options.min_speedup)
    return FolderConversion(graphs, FolderPlan({name: part.plan for name, part in parts.items()}), record, refusal)


def _replaying(requests: Mapping[str, Request], plan: FolderPlan) -> dict[str, Request]:
    """Give each request the plan of its part."""
    if requests.keys() != plan.parts.keys():
        raise UsageError(f"The plan is for {listing(plan.parts)}, but the folder holds {listing(requests)}.")
    return {
        name: replace(request, plan=plan.parts[name], options=plan.parts[name].applied_to(request.options))
        for name, request in requests.items()
    }


def paired_parts(original: Contents, converted: Path) -> dict[str, Graph]:
    """Load the model in the folder ``converted`` that has the name of each original."""
    lacking = [name for name in original.models if not (converted / name).is_file()]
    if lacking:
        raise ModelError(f"{converted} lacks {listing(lacking)}. Compare a folder with its own conversion.")
    return {name: load_graph(converted / name) for name in original.models}


def compare_folders(
    original: Contents, converted: Path, results: Mapping[str, Graph], data: Any, options: Options
) -> FolderRecord:
    """Compare each of the ``results`` with its original, on that part's share of the data."""
    shared = FolderData(data, original.models, options)
    requests = requests_for(original, options, converted)
    records = shared.work_on_each(requests, lambda name, own: compare_models(own, results[name]), "is not verified")
    return shared.record(original.folder, converted, records)
