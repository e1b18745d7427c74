"""Fingerprints that tie stored statistics to what they were measured on."""

from __future__ import annotations

import hashlib
from typing import Any

from onnx import AttributeProto

from autocast.base.arrays import Feed
from autocast.ir import protos
from autocast.ir.graph import Graph
from autocast.ir.weights import Array, as_bytes, is_on_disk

_DIGITS = 16
_DATA_MODULUS = 16**_DIGITS
NO_DATA = "0" * _DIGITS


def model_fingerprint(graph: Graph) -> str:
    """Identifies the graph with its weights, however they are stored."""
    digest = hashlib.sha256(graph.fingerprint.encode())
    for _, tensor in sorted((graph.constants | graph.defaults).items()):
        if is_on_disk(tensor):
            for raw in graph.weights.raw(tensor):
                digest.update(raw)
        else:
            for values in graph.weights.chunks(tensor):
                _add_values(digest, values)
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


class DataFingerprint:
    """Identifies a set of feeds. It is the sum of theirs, so it ignores their order, and those of shards add up."""

    def __init__(self) -> None:
        self.text = NO_DATA

    def add(self, feed: Feed) -> None:
        self.text = add_data_fingerprints(self.text, feed_fingerprint(feed))


def feed_fingerprint(feed: Feed) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(feed.items()):
        for array in value if isinstance(value, list) else [value]:
            digest.update(repr((name, array.shape)).encode())
            _add_values(digest, array)
    return digest.hexdigest()[:_DIGITS]


def add_data_fingerprints(first: str, second: str) -> str:
    return f"{(int(first, 16) + int(second, 16)) % _DATA_MODULUS:0{_DIGITS}x}"


def _add_values(digest: Any, values: Array) -> None:
    digest.update(repr(values.tolist()).encode() if values.dtype.hasobject else as_bytes(values))
