"""Applies the user's own choices of precision, which take precedence over the rules.

The user keeps nodes in FP32 with ``--nodes_to_exclude``, ``--op_types_to_exclude``, ``--max_depth_of_reduction`` or a
``custom_rule``, and forces nodes to 16 bits with ``--nodes_to_include`` or ``--op_types_to_include``. Name patterns are
regular expressions that must match from the start of a node's name, as in ModelOpt's AutoCast.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Container, Iterator, Sequence

from autocast import parsing
from autocast.config import Options
from autocast.errors import suggestion
from autocast.graph import protos
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.log import warn
from autocast.plan import Heading
from autocast.rules.facts import Facts, Pin


def included(facts: Facts) -> set[Node]:
    """Return the nodes that the user forces to 16 bits."""
    return set(_matching(facts, facts.options.nodes_to_include, facts.options.op_types_to_include))


class CustomRule:
    """Asks the user's ``custom_rule`` about each node with an FP32 operand, and remembers the answers.

    One conversion looks at several forms of the graph, but the user's code must see each node only once.
    """

    def __init__(self, options: Options) -> None:
        self._rule = options.custom_rule
        self._answers: dict[tuple[str, str], bool] = {}

    def exclusions(self, graph: Graph) -> set[str]:
        """Return the names of the nodes that the custom rule keeps in FP32."""
        if self._rule is None:
            return set()
        nodes = [node.proto for node in graph.nodes if node.proto is not None and graph.fp32_among(node.operands)]
        for node in nodes:
            if (node.name, node.op_type) not in self._answers:
                # The rule gets a copy, which it is free to change.
                self._answers[node.name, node.op_type] = self._rule.check(copy.deepcopy(node))
        return {node.name for node in nodes if self._answers[node.name, node.op_type]}


def chosen_by_the_user(graph: Graph, options: Options, custom_exclusions: Container[str]) -> set[str]:
    """Return the names of the nodes whose precision a flag or the custom rule sets."""
    facts = Facts(graph, options, {}, {}, is_measured=False)
    nodes = included(facts) | {pin.node for pin in user_pins(facts, custom_exclusions)}
    return {node.name for node in nodes} | {node.name for node in graph.nodes if node.op in options.tensor_block_dict}


def user_pins(facts: Facts, custom_exclusions: Container[str]) -> Iterator[Pin]:
    """Pin the nodes that the user keeps in FP32. ``custom_exclusions`` is the result of ``CustomRule.exclusions``."""
    options = facts.options
    for node, why in _matching(facts, options.nodes_to_exclude, options.op_types_to_exclude).items():
        yield Pin(node, Heading.EXCLUDED, why)
    for node in facts.constraints:
        if node.is_among(custom_exclusions):
            yield Pin(node, Heading.EXCLUDED, f"the custom rule {type(options.custom_rule).__name__} says so")

    limit = options.max_depth_of_reduction
    if limit is not None:
        for node in facts.constraints:
            depth = facts.work.depth(node) or 0
            if depth > limit:
                detail = f"it sums {depth:.0f} terms, above --max_depth_of_reduction {limit}"
                yield Pin(node, Heading.DEEP_REDUCTION, detail)


def _matching(facts: Facts, patterns: Sequence[str], op_types: Sequence[str]) -> dict[Node, str]:
    """Return the nodes that match, each with the reason. A Carry node has the name and type of its If, Loop or Scan."""
    compiled = [re.compile(pattern) for pattern in patterns]
    found = {}
    for node in facts.constraints:
        if node.proto is None:
            continue
        if op_types and node.proto.op_type in op_types:
            found[node] = f"its type is {node.proto.op_type}"
        for pattern in compiled:
            if pattern.match(node.proto.name):
                found.setdefault(node, f"its name matches '{pattern.pattern}'")
    return found


def warn_of_unmatched(graphs: Sequence[Graph], options: Options) -> None:
    """Warn about each pattern or operator type that matches no node in any of the graphs, since it is likely a typo."""
    nodes = [node for graph in graphs for node in protos.all_nodes(graph.proto)]
    for flag in ("nodes_to_exclude", "nodes_to_include"):
        for pattern in getattr(options, flag):
            if any(re.match(pattern, node.name) for node in nodes):
                continue
            matches_inside = any(re.search(pattern, node.name) for node in nodes)
            hint = " A pattern must match from the start of a name: put .* before it." if matches_inside else ""
            warn(f"--{flag}: '{pattern}' matches no node.{hint}")

    op_types = {node.op_type for node in nodes}
    named_types = {
        "--op_types_to_exclude": options.op_types_to_exclude,
        "--op_types_to_include": options.op_types_to_include,
        "--trt_plugins_precision": tuple(parsing.parse_plugin_types(options.trt_plugins_precision)),
        "tensor_block_dict": tuple(options.tensor_block_dict),
    }
    for flag, named in named_types.items():
        for op_type in named:
            if op_type not in op_types:
                warn(f"{flag}: '{op_type}' matches no node.{suggestion(op_type, op_types)}")
