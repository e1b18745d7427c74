"""The user's own choice of nodes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from autocast.analysis.facts import Facts, Pin
from autocast.base import syntax
from autocast.base.errors import suggestion
from autocast.base.log import warn
from autocast.ir import protos
from autocast.ir.graph import Graph, Node
from autocast.options import Options


def _matching(facts: Facts, patterns: Sequence[str], op_types: Sequence[str]) -> Iterator[tuple[Node, str]]:
    """The nodes that are named, and by what. A Carry goes by its If, Loop or Scan."""
    compiled = [re.compile(pattern) for pattern in patterns]
    for node in facts.constraints if patterns or op_types else ():
        if node.proto is None:
            continue
        if node.proto.op_type in op_types:
            yield node, f"its type is {node.proto.op_type}"
        elif match := next(filter(None, (pattern.match(node.proto.name) for pattern in compiled)), None):
            yield node, f"its name matches '{match.re.pattern}'"


def included(facts: Facts) -> set[Node]:
    return {node for node, _ in _matching(facts, facts.options.nodes_to_include, facts.options.op_types_to_include)}


def excluded(facts: Facts) -> Iterator[Pin]:
    options = facts.options
    for node, why in _matching(facts, options.nodes_to_exclude, options.op_types_to_exclude):
        yield Pin(node, f"excluded: {why}")
    for node in facts.constraints if options.custom_rule is not None else ():
        # The rule gets a copy, which it is free to change.
        if node.proto is not None and options.custom_rule is not None:
            copy = type(node.proto).FromString(node.proto.SerializeToString())
            if options.custom_rule.check(copy):
                yield Pin(node, f"excluded: the custom rule {type(options.custom_rule).__name__} says so")


def deep_reductions(facts: Facts) -> Iterator[Pin]:
    limit = facts.options.max_depth_of_reduction
    for node in facts.constraints if limit is not None else ():
        if limit is not None and (depth := facts.work.depth(node) or 0) > limit:
            yield Pin(node, f"deep reduction: it sums {depth:.0f} terms, above --max_depth_of_reduction {limit}")


def warn_of_unmatched(graph: Graph, options: Options) -> None:
    nodes = list(protos.all_nodes(graph.proto))
    op_types = {node.op_type for node in nodes}
    for flag in ("nodes_to_exclude", "nodes_to_include"):
        for pattern in getattr(options, flag):
            if not any(re.match(pattern, node.name) for node in nodes):
                inside = any(re.search(pattern, node.name) for node in nodes)
                hint = " A pattern must match from the start of a name: put .* before it." if inside else ""
                warn(f"--{flag}: '{pattern}' matches no node.{hint}")
    named = {
        "--op_types_to_exclude": options.op_types_to_exclude,
        "--op_types_to_include": options.op_types_to_include,
        "--trt_plugins_precision": tuple(syntax.parse_plugin_types(options.trt_plugins_precision)),
        "tensor_block_dict": tuple(options.tensor_block_dict),
    }
    for flag, wanted in named.items():
        for op_type in (op_type for op_type in wanted if op_type not in op_types):
            warn(f"{flag}: '{op_type}' matches no node.{suggestion(op_type, op_types)}")
