"""The flow of ``emulate``: a model with a result's interface, which rounds as the target does on any CPU."""

from __future__ import annotations

from autocast.base.log import warn
from autocast.emulation.model import emulate
from autocast.ir.check import check
from autocast.ir.graph import Graph
from autocast.options import Options
from autocast.targets.target import target_of
from autocast.transforms.interface import with_interface_of


def emulated_model(converted: Graph, name: str, options: Options) -> Graph:
    arithmetic = target_of(options).arithmetic
    if not converted.has_low_tensors:
        warn(f"{name} has no 16-bit tensor, so there is nothing to round. Give the converted model, not the original.")
        return converted
    emulated = with_interface_of(emulate(converted, arithmetic, options.seed), converted)
    check(emulated.proto, converted.proto)
    return emulated
