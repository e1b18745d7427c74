"""What a rule answers with."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from autocast.base.reasons import Heading, Reason
from autocast.ir.node import Node
from autocast.policy.facts import Facts


class Pin(NamedTuple):
    """Keeps a node in FP32."""

    node: Node
    reason: Reason


Rule = Callable[[Facts], Iterable[Pin]]


def pin(node: Node, heading: Heading, detail: str) -> Pin:
    return Pin(node, Reason(heading, detail))


def pin_all(nodes: Iterable[Node], heading: Heading, detail: str) -> Iterator[Pin]:
    return (pin(node, heading, detail) for node in nodes)
