"""The criteria: what counts as error, and how much of it is allowed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from autocast.base.checks import DEFAULT_KEY, Limits
from autocast.base.errors import UsageError, listing, suggestion
from autocast.data.inputs import show
from autocast.ir.graph import Graph
from autocast.ir.weights import Array
from autocast.options import Options
from autocast.verify.judge.metric import Metric, load_metric
from autocast.verify.judge.verdict import Finding, View

_POLYGRAPHY_DEFAULT = 1e-5


@dataclass(frozen=True)
class Criteria:
    """Each mapping goes by output name, and its key "" stands for the other outputs."""

    tolerances: Mapping[str, float]
    atol: Mapping[str, float] = field(default_factory=dict)
    rtol: Mapping[str, float] = field(default_factory=dict)
    metric: Metric | None = None  # it takes the place of the built-in statistic

    @staticmethod
    def of(options: Options, graph: Graph) -> Criteria:
        default = {DEFAULT_KEY: options.precision.default_tolerance}
        return Criteria(
            default | _by_output(options.tolerance, "--tolerance", graph),
            _by_output(options.atol, "--atol", graph),
            _by_output(options.rtol, "--rtol", graph),
            None if options.metric is None else load_metric(options.metric),
        )

    @property
    def tolerance(self) -> float:
        return self.tolerances[DEFAULT_KEY]

    def tolerance_of(self, output: str) -> float:
        return self.tolerances.get(output, self.tolerance)

    def checks_elements_of(self, output: str) -> bool:
        return any(key in limits for key in (output, DEFAULT_KEY) for limits in (self.atol, self.rtol))

    def worst_element(self, output: str, feed: int, expected: Array, actual: Array) -> Finding:
        """The element that is off by most times its limit. As in Polygraphy, it fails only beyond both limits."""
        atol = self.atol.get(output, self.atol.get(DEFAULT_KEY, _POLYGRAPHY_DEFAULT))
        rtol = self.rtol.get(output, self.rtol.get(DEFAULT_KEY, _POLYGRAPHY_DEFAULT))
        expected = expected.astype(np.float64)
        with np.errstate(all="ignore"):
            excess = np.abs(actual - expected) / np.maximum(atol, rtol * np.abs(expected))
        excess = np.where((actual == expected) | ~np.isfinite(expected), 0.0, excess)  # the faults cover inf and NaN
        place = np.unravel_index(excess.argmax(), excess.shape)
        detail = (
            f"element {show(list(map(int, place)))} of feed {feed} is {actual[place]:.6g}, not {expected[place]:.6g}"
        )
        return Finding(View.ELEMENTS, output, float(excess[place]), 1.0, detail)


def _by_output(limits: Limits | None, flag: str, graph: Graph) -> dict[str, float]:
    if limits is None:
        return {}
    if not isinstance(limits, Mapping):
        return {DEFAULT_KEY: limits}
    for name in limits:
        if name != DEFAULT_KEY and name not in graph.outputs:
            raise UsageError(
                f"{flag}: the model has no output '{name}'. It gives {listing(graph.outputs, 20)}."
                + suggestion(name, graph.outputs)
            )
    return dict(limits)
