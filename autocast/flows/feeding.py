"""Turns whatever the user gave as data into feeds."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from autocast.analysis.dependence import input_hints
from autocast.base.log import warn
from autocast.data.feeds import Feeds, no_samples_error
from autocast.data.random import random_feeds
from autocast.data.readers.formats import Context
from autocast.data.readers.objects import label_of, read_sources
from autocast.data.rollouts.rollout import Rollout, Statefulness
from autocast.emulation.model import emulate
from autocast.emulation.randomness import with_fixed_draws
from autocast.ir.graph import Graph
from autocast.ir.running.sessions import on_runtime
from autocast.options import Options
from autocast.runtime.providers import Backend


def open_feeds(graph: Graph, data: Any, options: Options, backend: Backend) -> Feeds:
    """The user's data, with any state that it lacks; or random feeds if there is none."""
    state = Statefulness.of(graph, options)
    if data is None:
        _warn_of_unused(options, "steps", "preprocess", because="there is no calibration data")
        return random_feeds(graph, options, input_hints(graph))

    sources = list(read_sources(data, Context(graph, options, state.inputs)))
    if not sources:
        raise no_samples_error(label_of(data))
    _warn_of_unused(options, "val_range", because="it describes random inputs")
    left_out = state.left_out_of(graph, sources[0])
    if left_out:
        runnable = emulate(with_fixed_draws(graph, options.seed))
        with on_runtime(runnable.proto, runnable.weights, backend) as loaded:
            return Rollout(graph, options, replace(state, pairs=left_out), loaded.run).feeds(sources)

    _warn_of_unused(options, "steps", because="the data leaves out no state that --state or the model's names show")
    if options.preprocess is None:
        _warn_of_unused(options, "input_shapes", because="it describes random inputs, images and first states")
    feeds = Feeds(graph, sources)
    feeds.refuse_if_empty(label_of(data))
    return feeds


def _warn_of_unused(options: Options, *names: str, because: str) -> None:
    for name in names:
        if getattr(options, name) not in (None, ()):
            warn(f"--{name} is ignored: {because}.")
