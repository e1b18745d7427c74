"""Links: an output of one part that is an input of another. Both ends must have one type."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from autocast.base.precision import FLOAT
from autocast.base.reasons import Heading, Reason
from autocast.ir.graph import Graph
from autocast.ir.operators import OUTPUT
from autocast.recorder.index import Link


def find_links(models: Mapping[str, Graph], seen: Iterable[Link], recorded: Collection[str]) -> list[Link]:
    """The links that were ``seen``, and those whose declared shapes fit where the recording cannot tell.

    It cannot if a part never ran. Nor does it recognise a slice of an output, so an input with no source that was
    seen is linked if just one output fits it.
    """
    links = set(seen)
    explained = {(link.consumer, link.input) for link in links}
    guesses = defaultdict(list)
    for producer, consumer in itertools.permutations(models, 2):
        for link in _possible_links(models, producer, consumer):
            if producer not in recorded or consumer not in recorded:
                links.add(link)
            elif (consumer, link.input) not in explained:
                guesses[consumer, link.input].append(link)
    links.update(fitting[0] for fitting in guesses.values() if len(fitting) == 1)
    return sorted(link for link in links if _types(models, link) == (FLOAT, FLOAT))


def _possible_links(models: Mapping[str, Graph], producer: str, consumer: str) -> Iterator[Link]:
    giving, taking = models[producer], models[consumer]
    inputs = [name for name in taking.floats(taking.inputs) if name not in taking.defaults]
    for output, name in itertools.product(giving.floats(giving.outputs), inputs):
        given, taken = giving.shape(output), taking.shape(name)
        if given is not None and taken is not None:
            sizes = zip(given, taken, strict=False)
            differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
            if differ or len(given) != len(taken):
                continue
        yield Link(producer, output, consumer, name)


def _types(models: Mapping[str, Graph], link: Link) -> tuple[int | None, int | None]:
    return models[link.producer].types.get(link.output), models[link.consumer].types.get(link.input)


def ends_to_widen(
    links: Iterable[Link], originals: Mapping[str, Graph], converted: Mapping[str, Graph]
) -> dict[str, dict[str, Reason]]:
    """For each part, the Input and Output nodes that are 16-bit although the other end is FP32."""
    pins: dict[str, dict[str, Reason]] = {}
    for link in links:
        given, taken = _types(converted, link)
        if given == taken:
            continue
        if given == FLOAT:
            part, why = link.consumer, f"it takes the FP32 '{link.output}' of {link.producer}"
            nodes = [originals[part].producers[link.input]]
        else:
            part, why = link.producer, f"it becomes the FP32 '{link.input}' of {link.consumer}"
            nodes = [node for node in originals[part].consumers(link.output) if node.op == OUTPUT]
        for node in nodes:
            pins.setdefault(part, {}).setdefault(node.name, Reason(Heading.TIED, why))
    return pins
