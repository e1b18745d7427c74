"""What the calibration data never exercised."""

from __future__ import annotations

import math
from collections.abc import Iterator

from autocast.base.errors import listing
from autocast.calibration.probes import needs_probe
from autocast.calibration.statistics import Statistics
from autocast.ir.dataflow import origins, unlabelled, upstream
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import HEAVY, PASSING

_NEAR_AN_END = 0.5  # the usual threshold


def unexercised(graph: Graph, statistics: Statistics) -> list[str]:
    """Phrases such as "'use_cache_branch' was never true"."""
    of_the_inputs = [*_fixed_flags(statistics), *_subgraphs_never_run(graph, statistics), *_empty_inputs(statistics)]
    return [*of_the_inputs, *_one_sided_scores(graph, statistics)]


def _one_sided_scores(graph: Graph, statistics: Statistics) -> Iterator[str]:
    """A detector that never fired was verified only on saying no."""
    for name in graph.floats(graph.outputs):
        sources = origins(graph, name, lambda node: node.effect in PASSING)
        scores = [value for value in sources if value in graph.producers and graph.producers[value].op == "Sigmoid"]
        seen = [statistics.ranges[value] for value in scores if value in statistics.ranges]
        if seen and (highest := max(each.max for each in seen)) < _NEAR_AN_END:
            yield f"the score '{name}' never rose above {highest:.2g}"
        elif seen and (lowest := min(each.min for each in seen)) > 1 - _NEAR_AN_END:
            yield f"the score '{name}' never fell below {lowest:.2g}"


def _fixed_flags(statistics: Statistics) -> Iterator[str]:
    for name, values in statistics.inputs.flags.items():
        if len(values) == 1:
            yield f"'{name}' was never {'false' if True in values else 'true'}"


def _empty_inputs(statistics: Statistics) -> Iterator[str]:
    empty = [name for name, shapes in statistics.inputs.shapes.items() if not any(map(math.prod, shapes))]
    if empty:
        yield f"{listing(empty, 2)} {'was' if len(empty) == 1 else 'were'} always empty"


def _subgraphs_never_run(graph: Graph, statistics: Statistics) -> Iterator[str]:
    probed: set[int] = set()
    ran = {0}
    for node in graph.nodes:
        for value in graph.floats(node.outputs):
            if needs_probe(node) and not node.is_boundary:
                probed.add(node.scope)
            if value in statistics.ranges:
                ran.add(graph.scope_of[value])
    for scope in sorted(ran):
        ran.update(owner.scope for owner in graph.owners_of(scope))

    for node in graph.nodes:
        if node.scope not in ran or not (node.op == "If" or graph.is_loop(node)):
            continue
        for scope in node.bodies:
            if scope in probed and scope not in ran:
                yield _describe(graph, node, scope)


def _describe(graph: Graph, owner: Node, scope: int) -> str:
    if owner.op != "If":
        return f"the body of the {owner.op} '{owner.name}' never ran"
    assert owner.proto is not None
    branches = [attribute.name for attribute in owner.proto.attribute if attribute.HasField("g")]
    branch = branches[owner.bodies.index(scope)].removesuffix("_branch")
    causes = upstream(graph, unlabelled(owner.inputs[:1]), lambda node: node.effect not in HEAVY).values
    deciding = [name for name in graph.inputs if name in causes]
    reason = f", which depends on {listing(deciding, 2)}," if deciding else ""
    return f"the If '{owner.name}'{reason} never took its {branch} branch"
