"""Reduces every FP32 tensor to a few numbers inside the graph, so that only those leave the device."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from autocast.analysis.ranges import follows_from_inputs
from autocast.base.precision import FLOAT
from autocast.ir import protos
from autocast.ir.editor import Editor
from autocast.ir.graph import Node

# Each lane is a vector with an entry for each tensor: the probe, how iterations combine, and the entry
# of a tensor that was not seen. The sum of sizes also reveals NaN, which Min and Max lose.
_LANES = (
    ("ReduceMin", "ReduceMin", np.inf),
    ("ReduceMax", "ReduceMax", -np.inf),
    ("ReduceL1", "ReduceSum", 0.0),
    ("Shape", "ReduceSum", 0.0),
)
SHAPE_END = -1


@dataclass
class Lanes:
    tensors: list[str] = field(default_factory=list)
    vectors: list[str] = field(default_factory=list)  # the graph values that hold the lanes


@dataclass(frozen=True)
class Probes:
    lanes: Lanes
    shaped: list[str]  # the tensors whose shapes are listed in `shapes`, each followed by SHAPE_END
    shapes: str | None


def add_probes(editor: Editor) -> Probes:
    """Add the probes, and their results as outputs of the model."""
    prober = _Prober(editor)
    lanes = prober.probe_scope(0)
    for vector in lanes.vectors:
        editor.add_output(vector, FLOAT)
    graph = editor.graph
    shaped = [v for v in graph.floats(graph.producers) if graph.scope_of[v] == 0 and graph.static_shape(v) is None]
    if not shaped:
        return Probes(lanes, [], None)
    end = editor.add_constant("probe_end", np.array([SHAPE_END], np.int64))
    shapes = prober.add("Concat", 0, *(part for v in shaped for part in (prober.add("Shape", 0, v), end)), axis=0)
    editor.add_output(shapes, TensorProto.INT64)
    return Probes(lanes, shaped, shapes)


class _Prober:
    def __init__(self, editor: Editor) -> None:
        self._edit, self._graph = editor, editor.graph
        self._flat = editor.add_constant("probe_flat", np.array([-1], np.int64))
        self._first_axis = editor.add_constant("probe_axis", np.array([0], np.int64))
        self._tensors: dict[int, list[str]] = {}
        self._counts: dict[int, str] = {}
        self._owners: dict[int, list[Node]] = {}
        for node in self._graph.nodes:
            if node.bodies:
                self._owners.setdefault(node.scope, []).append(node)
            for value in self._graph.floats(node.outputs) if not follows_from_inputs(node) else ():
                self._tensors.setdefault(self._graph.scope_of[value], []).append(value)

    def add(self, op: str, scope: int, *inputs: str, **attributes: object) -> str:
        return self._edit.add(op, inputs, self._edit.name("probe"), None, scope, None, **attributes)

    def probe_scope(self, scope: int) -> Lanes:
        parts = [self._probe_tensors(scope)] if scope in self._tensors else []
        for owner in self._owners.get(scope, ()):
            if owner.op == "If":
                parts += self._out_of_branches(owner)
            elif self._graph.is_loop(owner):
                parts += self._out_of_loop(owner)
        if len(parts) <= 1:
            return parts[0] if parts else Lanes()
        vectors = [self.add("Concat", scope, *lane, axis=0) for lane in zip(*(p.vectors for p in parts), strict=True)]
        return Lanes([tensor for part in parts for tensor in part.tensors], vectors)

    def _probe_tensors(self, scope: int) -> Lanes:
        tensors = self._tensors[scope]
        flats = [self.add("Reshape", scope, value, self._flat) for value in tensors]
        lanes = [[self.add(probe, scope, flat) for flat in flats] for probe, _, _ in _LANES[:-1]]
        lanes.append([self._count(scope, value, flat) for value, flat in zip(tensors, flats, strict=True)])
        vectors = [self.add("Concat", scope, *lane, axis=0) for lane in lanes]
        return Lanes(tensors, [*vectors[:-1], self.add("Cast", scope, vectors[-1], to=FLOAT)])

    def _count(self, scope: int, value: str, flat: str) -> str:
        if (shape := self._graph.static_shape(value)) is None:
            return self.add("Shape", scope, flat)
        if (count := math.prod(shape)) not in self._counts:
            self._counts[count] = self._edit.add_constant("probe_count", np.array([count], np.int64))
        return self._counts[count]

    def _out_of_branches(self, owner: Node) -> Iterator[Lanes]:
        """Each branch gives its own lanes, and blank ones in place of the other's."""
        for body in owner.bodies:
            if (inner := self.probe_scope(body)).tensors:
                for other in owner.bodies:
                    vectors = inner.vectors if other == body else self._blank(other, len(inner.tensors))
                    for vector in vectors:
                        self._edit.add_output(vector, FLOAT, [len(inner.tensors)])
                yield Lanes(inner.tensors, [self._edit.add_result(owner, "probe") for _ in _LANES])

    def _blank(self, scope: int, length: int) -> list[str]:
        blanks = (self._edit.add_constant("probe", np.full(length, blank, np.float32)) for _, _, blank in _LANES)
        return [self.add("Identity", scope, blank) for blank in blanks]

    def _out_of_loop(self, owner: Node) -> Iterator[Lanes]:
        """The body's lanes become scan outputs, which are then reduced over the iterations."""
        (body,) = owner.bodies
        if not (inner := self.probe_scope(body)).tensors:
            return
        proto, vectors = self._edit.nodes[owner.name], []
        results = len(self._graph.scopes[body].output) - (owner.op == "Loop")
        proto.output.extend([""] * (results - len(proto.output)))
        for name in ("scan_output_axes", "scan_output_directions"):
            if (given := owner.attribute(name)) is not None:
                protos.set_attribute(proto, name, [*given, *[0] * len(_LANES)])
        for vector, (_, combine, _) in zip(inner.vectors, _LANES, strict=True):
            self._edit.add_output(vector, FLOAT, [len(inner.tensors)])
            stacked = self._edit.add_result(owner, "probe")
            if self._graph.opset >= (13 if combine == "ReduceSum" else 18):
                vectors.append(self.add(combine, owner.scope, stacked, self._first_axis, keepdims=0))
            else:
                vectors.append(self.add(combine, owner.scope, stacked, axes=[0], keepdims=0))
        yield Lanes(inner.tensors, vectors)
