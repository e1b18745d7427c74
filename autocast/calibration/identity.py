"""Fingerprints that tie stored statistics to what they were measured on."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from onnx import AttributeProto

from autocast.data.feeds import Feeds
from autocast.ir import protos
from autocast.ir.graph import Graph
from autocast.ir.weights import as_bytes, is_on_disk

_DIGITS = 16
_DATA_MODULUS = 16**_DIGITS


def model_fingerprint(graph: Graph) -> str:
    """Identifies the graph with its weights, however they are stored."""
    digest = hashlib.sha256(graph.fingerprint.encode())
    for _, tensor in sorted((graph.constants | graph.defaults).items()):
        if is_on_disk(tensor):
            for raw in graph.weights.raw(tensor):
                digest.update(raw)
        else:
            for values in graph.weights.chunks(tensor):
                digest.update(as_bytes(values))
    return digest.hexdigest()[:_DIGITS]


def attributes_fingerprint(graph: Graph) -> str:
    """Identifies what ``model_fingerprint`` leaves out: the opsets, and the nodes' attributes."""
    digest = hashlib.sha256(repr(sorted(graph.opsets.items())).encode())
    for node in protos.all_nodes(graph.proto):
        if node.op_type == "Constant":
            continue
        for attribute in sorted(node.attribute, key=lambda attribute: attribute.name):
            if attribute.type not in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
                digest.update(node.name.encode() + attribute.SerializeToString())
    return digest.hexdigest()[:_DIGITS]


def data_fingerprint(feeds: Feeds, indices: Iterable[int]) -> str:
    """Identify a set of feeds by the sum of their hashes, which ignores their order and adds up over shards."""
    return _as_text(sum(map(feeds.fingerprint, indices)))


def add_data_fingerprints(first: str, second: str) -> str:
    return _as_text(int(first, 16) + int(second, 16))


def _as_text(total: int) -> str:
    return f"{total % _DATA_MODULUS:0{_DIGITS}x}"
