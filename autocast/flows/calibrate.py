"""Calibrates one shard of the feeds, here or spread over Dask workers."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from autocast.base.errors import UsageError
from autocast.calibration.calibrate import calibrate
from autocast.calibration.identity import attributes_fingerprint, data_fingerprint, model_fingerprint
from autocast.calibration.statistics import Statistics
from autocast.data.readers.objects import named_paths
from autocast.flows.feeding import open_feeds
from autocast.ir.graph import Graph
from autocast.ir.load import ModelSource
from autocast.options import Options
from autocast.runtime import cluster
from autocast.runtime.providers import select
from autocast.transforms.prepare.settle import load_original
from autocast.verify.reference import measurable


def calibrate_here(graph: Graph, data: Any, options: Options, first: int, step: int) -> Statistics:
    """The statistics of every ``step``-th feed, from ``first``."""
    backend = select(options.reference_providers, options.trt_plugins)
    feeds = open_feeds(graph, data, options, backend)
    original = measurable(graph, feeds, backend, options.seed)
    indices = range(first, len(feeds), step)
    return replace(
        calibrate(original, indices),
        model=model_fingerprint(graph),
        attributes=attributes_fingerprint(graph),
        data=data_fingerprint(feeds, indices),
    )


def calibrate_on_workers(
    model: ModelSource, data: Any, options: Options, first: int, step: int, workers: int | None, scheduler: str | None
) -> Statistics:
    """The statistics of every ``step``-th feed, from ``first``, with the feeds dealt out among Dask workers."""
    data_paths = [os.path.abspath(path) for path in named_paths(data)]
    if not data_paths or not isinstance(model, str | os.PathLike):
        raise UsageError("Workers get paths, never arrays. Give the model and the calibration data as files.")
    model_path = os.path.abspath(model)
    with cluster.connect(workers, scheduler, needs_gpu=options.needs_gpu) as pool:
        count = pool.size(options.needs_gpu)
        tasks = [(model_path, data_paths, options, first + worker * step, step * count) for worker in range(count)]
        return Statistics.merge(*pool.results(_calibrate_file, tasks, options.needs_gpu))


def _calibrate_file(path: str, data: list[str], options: Options, first: int, step: int) -> Statistics:
    return calibrate_here(load_original(path), data, options, first, step)
