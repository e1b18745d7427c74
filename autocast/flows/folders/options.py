"""Deals out the options that name an input or an output to the parts that have it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from autocast.base import syntax
from autocast.base.checks import DEFAULT_KEY
from autocast.ir.graph import Graph
from autocast.options import Options

_BY_OUTPUT = ("tolerance", "atol", "rtol")
_BY_INPUT = ("input_shapes", "profile_shapes", "val_range")


def options_of_part(options: Options, graph: Graph, all_parts: Collection[Graph]) -> Options:
    """A name that no part has is left in, so that it is refused as it would be for one model."""
    foreign_inputs = {name for part in all_parts for name in part.inputs} - set(graph.inputs)
    all_outputs = {name for part in all_parts for name in part.outputs}
    foreign_outputs = all_outputs - {*graph.outputs, DEFAULT_KEY}

    changes: dict[str, Any] = {}
    for option in _BY_OUTPUT:
        limits = getattr(options, option)
        if isinstance(limits, Mapping):
            changes[option] = {name: limit for name, limit in limits.items() if name not in foreign_outputs}
    for option in _BY_INPUT:
        entries = getattr(options, option)
        changes[option] = tuple(
            entry for entry in entries if _names_one_of(entry, graph.inputs) or not _names_one_of(entry, foreign_inputs)
        )
    pairs = zip(options.state, syntax.parse_states(options.state, all_outputs), strict=True)
    own = [entry for entry, (output, name) in pairs if output not in foreign_outputs and name not in foreign_inputs]
    return replace(options, state=tuple(own), **changes)


def _names_one_of(entry: str, inputs: Collection[str]) -> bool:
    return bool(syntax.names_matching(entry.rpartition(":")[0], inputs))
