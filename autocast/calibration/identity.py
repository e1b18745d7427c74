"""Fingerprints that tie stored statistics to what they were measured on."""

from __future__ import annotations

import hashlib

from autocast.ir.graph import Graph
from autocast.ir.weights import as_bytes, is_on_disk


def model_fingerprint(graph: Graph) -> str:
    """Identifies the graph with its weights, however they are stored."""
    digest = hashlib.sha256(graph.fingerprint.encode())
    for _, tensor in sorted((graph.constants | graph.defaults).items()):
        if is_on_disk(tensor):
            for raw in graph.weights.raw(tensor):
                digest.update(raw)
            continue
        for values in graph.weights.chunks(tensor):
            digest.update(repr(values.tolist()).encode() if values.dtype.hasobject else as_bytes(values))
    return digest.hexdigest()[:16]
