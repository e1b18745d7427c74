"""Gives a new name to every tensor whose values the conversion changed.

Tools find weights by name: TensorRT's refit, a LoRA merge, a quantizer's table of ranges. If a weight that was
rescaled or folded kept its name, such a tool would put the original values back, and the model would be silently
wrong. Under a new name the tool reports a missing weight, and the report's ``renamed`` table says where it went.

This is the last step of a conversion, so plans and statistics go on using the original's names.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto

from autocast.base.precision import LOW_TYPES
from autocast.ir import protos
from autocast.ir.graph import Graph
from autocast.ir.weights import Weights, as_bytes
from autocast.transforms.rescale import Origin


class Renamed(NamedTuple):
    graph: Graph
    names: dict[str, str]  # from the original's name to the result's


def with_changed_tensors_renamed(converted: Graph, original: Graph, origins: Mapping[str, Origin]) -> Renamed:
    """Rename the weights whose values differ from the original's, and the activations that were rescaled."""
    changed = [name for name, origin in origins.items() if origin.exponent and name == origin.value]
    for name, tensor in converted.constants.items():
        if name in original.constants and not _has_same_values(original.weights, original.constants[name], tensor):
            changed.append(name)
    changed = [name for name in dict.fromkeys(changed) if name in converted.scope_of and name not in converted.outputs]

    free_names = protos.Names([*original.scope_of, *converted.scope_of])
    new_names = {name: free_names.fresh(f"{name}_modified") for name in changed}
    names = _replaced_weights(converted, original) | new_names
    if not new_names:
        return Renamed(converted, names)
    return Renamed(Graph(_renamed_copy(converted.proto, new_names), converted.weights), names)


def _has_same_values(weights: Weights, original: TensorProto, converted: TensorProto) -> bool:
    """Whether the converted weight is the original one, apart from rounding to its type."""
    if original.dims != converted.dims:
        return False
    if weights.is_only_retyped(original, converted):
        return True
    actual = weights.values(converted)
    with np.errstate(over="ignore"):
        expected = weights.values(original).astype(actual.dtype)
    if converted.data_type in LOW_TYPES:
        # A tiny quantization scale is rounded up to the least positive number, and not to zero.
        least = np.uint16(1).view(actual.dtype)
        actual = np.where((expected == 0) & (actual == least), expected, actual)
    return as_bytes(actual) == as_bytes(expected)


def _replaced_weights(converted: Graph, original: Graph) -> dict[str, str]:
    """Map each weight that is gone to the weight that its consumer reads instead, as after folding into a bias."""
    names = {}
    for name in original.floats(original.constants.keys() - converted.scope_of.keys()):
        for consumer, position in original.uses(name):
            counterpart = converted.by_name.get(consumer.name)
            if counterpart is not None and counterpart.op == consumer.op:
                replacement = counterpart.input(position)
                if replacement in converted.constants and replacement not in original.scope_of:
                    names[name] = replacement
    return dict(sorted(names.items()))


def _renamed_copy(model: ModelProto, names: Mapping[str, str]) -> ModelProto:
    model = protos.copy_of(model)
    for scope in protos.scopes(model.graph):
        for node in scope.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for listed in (scope.initializer, scope.input, scope.value_info, scope.output):
            for entry in listed:
                entry.name = names.get(entry.name, entry.name)
    return model
