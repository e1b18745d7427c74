"""Checks each converted model of an application on its own, because what the application prints may hide a fault."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autocast.base.arrays import Feed
from autocast.base.errors import CalibrationDataError, ModelError, brief
from autocast.base.log import warn
from autocast.data.columns import Source
from autocast.data.feeds import Feeds
from autocast.data.inputs import inputs_of
from autocast.ir.graph import Graph
from autocast.options import Options
from autocast.runtime.providers import Backend
from autocast.verify.gates.load import load_check
from autocast.verify.judge.criteria import Criteria
from autocast.verify.judge.verdict import View
from autocast.verify.judge.wording import describe_finding
from autocast.verify.reference import Reference
from autocast.verify.runners import choose_runner
from autocast.verify.settle import settle
from autocast.verify.verifier import Verifier

# These findings fail an application. The others are means over the feeds, which here include the very worst calls.
_GROSS_VIEWS = (View.FAULT, View.WORST_FEED, View.FILLS, View.FLIPS)


class Pair(NamedTuple):
    name: str
    original: Graph
    converted: Graph


def model_failure(pair: Pair, calls: Sequence[Source], options: Options) -> str | None:
    """Return why the converted model fails the application, or ``None``.

    The model must pass the load check. None of the recorded ``calls`` may have a fault or be off by ten times the
    tolerance. The verifier replays the original's decisions, so a near tie that changes a shape is no fault.
    """
    try:
        feeds = Feeds(pair.original, calls)
        feed = feeds[0] if calls else _zeros_for(pair.original)
        check = load_check(pair.converted, pair.original, feed, as_written=True)
        if check.failure is not None:
            return f"the converted {pair.name} fails in ONNX Runtime with the default options: {check.failure}"
        if check.why_skipped is not None:
            warn(f"The converted {pair.name} was not loaded as it is written: {check.why_skipped}.")
        return _gross_error(pair, feeds, options) if calls else None
    except (CalibrationDataError, ModelError) as error:
        warn(f"{pair.name} cannot be run outside the application, so only the lines judge it: {brief(error)}.")
        return None


def _zeros_for(graph: Graph) -> Feed:
    """Return a feed for the load check of a model that the application never ran."""
    feed: Feed = {}
    for spec in inputs_of(graph):
        if spec.required:
            shape = [size if isinstance(size, int) else 1 for size in spec.shape or ()]
            zeros = np.zeros(shape, spec.dtype)
            feed[spec.name] = [zeros] if spec.is_sequence else zeros
    return feed


def _gross_error(pair: Pair, feeds: Feeds, options: Options) -> str | None:
    reference = Reference(pair.original, feeds, Backend(), options.seed)
    verifier = Verifier.of(reference, range(len(feeds)), choose_runner(options), Criteria.of(options, pair.original))
    verdict = settle(verifier, pair.converted).final.verdict
    if verdict.run_failure is not None:
        return f"the converted {pair.name} does not run: {verdict.run_failure}"
    for finding in verdict.findings:
        if finding.view in _GROSS_VIEWS and finding.severity > 1:
            return f"{pair.name} fails on equal inputs: {describe_finding(finding)}"
    return None
