"""Has a library fuse the graph, and checks that the result is a valid model with the same interface."""

from __future__ import annotations

import tempfile
from pathlib import Path

from autocast.base.errors import ModelError
from autocast.ir import protos, save
from autocast.ir.check import new_fault
from autocast.ir.graph import FIRST_IR_WITH_OVERRIDES, Graph
from autocast.ir.load import read_model
from autocast.runtime.fusers import require_fusers, run_fuser
from autocast.transforms.prepare.normalize import normalize

_CONTRIB = "com.microsoft"


def fused_by(fuser: str, graph: Graph) -> Graph:
    """Return the fused graph, or raise ``ModelError``. The fuser holds all the weights in memory."""
    require_fusers()
    with tempfile.TemporaryDirectory(prefix="autocast-") as folder:
        path = Path(folder, "model.onnx")
        save.save(graph.proto, graph.weights, path, external_data=False)
        fused = run_fuser(fuser, path)
    if _CONTRIB not in protos.opsets(fused):
        fused.opset_import.add(domain=_CONTRIB, version=1)  # ONNX Runtime's fuser leaves it out
    for side in ("input", "output"):
        wanted = [value for value in getattr(graph.proto.graph, side) if value.name in graph.inputs + graph.outputs]
        found = {value.name: value.type.tensor_type.elem_type for value in getattr(fused.graph, side)}
        if any(found.get(value.name) != value.type.tensor_type.elem_type for value in wanted):
            raise ModelError(f"it changes the model's {side}s")
        del getattr(fused.graph, side)[:]
        getattr(fused.graph, side).extend(wanted)
    fused.producer_name, fused.producer_version = graph.proto.producer_name, graph.proto.producer_version
    fused.ir_version = max(fused.ir_version, FIRST_IR_WITH_OVERRIDES)

    result = Graph(normalize(read_model(fused, graph.weights), graph.weights), graph.weights)
    fault = new_fault(result.proto, graph.proto)
    if fault:
        raise ModelError(f"it writes an invalid model: {fault}")
    return result
