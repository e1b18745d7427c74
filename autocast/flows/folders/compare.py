"""The flow that compares two folders on data, part by part."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autocast.base.errors import ModelError, listing
from autocast.data.readers.objects import reusable
from autocast.flows.compare import compare_models
from autocast.flows.folders.contents import Contents
from autocast.flows.folders.data import FolderData
from autocast.flows.folders.parts import report_of, requests_for, work_on_each
from autocast.ir.graph import Graph
from autocast.options import Options
from autocast.report.report import Report
from autocast.runtime.providers import select
from autocast.transforms.prepare.normalize import load_graph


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
    return report_of(original.folder, converted, shared, parts, lambda report: report)
