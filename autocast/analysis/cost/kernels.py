"""Groups a graph's nodes into the kernels that a runtime would launch."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from autocast.analysis.cost.fusions import optimiser_fusions
from autocast.analysis.dependence import reads_values
from autocast.analysis.patterns.attention import attention_blocks
from autocast.base.precision import FLOAT, LOW_TYPES
from autocast.ir.dataflow import downstream, once_per_graph, outputs_of, unlabelled
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import ADDING, HEAVY, QUANTIZING, SCALING, Effect

# What a compiler folds into the kernel of the MatMul or the Conv before it.
_EPILOGUE = ADDING | SCALING | QUANTIZING | {Effect.CAST, Effect.BOUND, Effect.SIGN, Effect.SATURATE, Effect.POWER}
_EPILOGUE |= {Effect.ACTIVATE}


@dataclass(eq=False)
class Kernel:
    nodes: list[Node] = field(default_factory=list)
    reads: list[str] = field(default_factory=list)  # from memory
    writes: list[str] = field(default_factory=list)

    @property
    def is_heavy(self) -> bool:
        return self.nodes[0].effect in HEAVY


def separate_kernels(graph: Graph, fused_attention: Iterable[Sequence[Node]] = ()) -> Sequence[Kernel]:
    """ONNX Runtime's way: a kernel for each node, Casts too, but for what its optimiser fuses."""
    group_of = {node: group for group in (*optimiser_fusions(graph), *fused_attention) for node in group}
    grouping = _Grouping(graph)
    kernels: dict[Node, Kernel] = {}  # by a group's first node
    for node in grouping.launched:
        first = group_of[node][0] if node in group_of else node
        kernels[first] = grouping.put(node, kernels.get(first))
    return grouping.finish()


def compiled_kernels(graph: Graph, fused_attention: Sequence[Sequence[Node]]) -> Sequence[Kernel]:
    """TensorRT's way: light operators and Casts join their neighbours, and products of one operand run together."""
    if len(fused_attention) == len(attention_blocks(graph)):
        return _with_all_attention_fused(graph)
    return _compiled(graph, fused_attention)


def has_fp32_arithmetic(graph: Graph, node: Node) -> bool:
    """Whether a product is FP32 between Casts from and to 16 bits. TensorRT makes one 16-bit kernel of that."""
    if node.effect not in HEAVY or graph.float_type(node) != FLOAT:
        return False
    sources = [graph.producers.get(value) for value in graph.floats(node.inputs)]
    readers = graph.consumers(node.outputs[0])
    is_widened = all(cast and cast.op == "Cast" and graph.types.get(cast.inputs[0]) in LOW_TYPES for cast in sources)
    return is_widened and all(cast.op == "Cast" and graph.float_type(cast) in LOW_TYPES for cast in readers)


@once_per_graph
def _with_all_attention_fused(graph: Graph) -> list[Kernel]:
    return _compiled(graph, attention_blocks(graph))


def _compiled(graph: Graph, fused_attention: Iterable[Sequence[Node]]) -> list[Kernel]:
    first_of_block = {node: block[0] for block in fused_attention for node in block}
    widened = [value for node in graph.nodes if has_fp32_arithmetic(graph, node) for value in graph.floats(node.inputs)]
    grouping = _Grouping(graph, free_casts={graph.producers[value] for value in widened})
    by_operand: dict[tuple[str, int | None], Kernel] = {}
    for node in grouping.launched:
        if node in first_of_block:
            grouping.put(node, grouping.kernel_of.get(first_of_block[node]))
        elif node.op == "MatMul" and graph.is_foldable(node.inputs[1]):
            operand = grouping.buffer(node.inputs[0]), graph.float_type(node)
            by_operand[operand] = grouping.put(node, by_operand.get(operand))
        elif node.effect in HEAVY:
            grouping.put(node, None)
        else:
            previous = grouping.latest_kernel_before(node)
            joins = previous is not None and (not previous.is_heavy or node.effect in _EPILOGUE)
            grouping.put(node, previous if joins else None)
    return grouping.finish()


@once_per_graph
def _launched(graph: Graph) -> Iterator[Node]:
    """The nodes that need a kernel. The others are folded, are arithmetic on shapes, or move no data."""
    sources = unlabelled(graph.inputs) | unlabelled(outputs_of(n for n in graph.nodes if n.operator.is_random))
    varying = downstream(graph, sources, reads_values).nodes
    for node in graph.nodes:
        computes = not (node.is_boundary or node.bodies or _is_a_view(graph, node))
        if computes and node in varying and any(map(graph.is_float, node.operands)):
            yield node


def _is_a_view(graph: Graph, node: Node) -> bool:
    return node.effect is Effect.VIEW or graph.is_copy(node)


class _Grouping:
    def __init__(self, graph: Graph, free_casts: Container[Node] = ()) -> None:
        self._graph = graph
        self._kernels: list[Kernel] = []
        self._places: dict[Kernel, int] = {}
        self._buffers: dict[str, str] = {}  # for a view, the value whose memory it shares
        self.kernel_of: dict[Node, Kernel] = {}
        self.launched = [node for node in _launched(graph) if node not in free_casts]
        for node in graph.nodes:
            if _is_a_view(graph, node) or node in free_casts:
                self._buffers[node.outputs[0]] = self.buffer(node.inputs[0])

    def latest_kernel_before(self, node: Node) -> Kernel | None:
        kernels = [self._producing_kernel(value) for value in node.inputs]
        return max(filter(None, kernels), key=self._places.__getitem__, default=None)

    def put(self, node: Node, kernel: Kernel | None) -> Kernel:
        """Add the node to a kernel, or to a new one."""
        if kernel is None:
            kernel = Kernel()
            self._places[kernel] = len(self._kernels)
            self._kernels.append(kernel)
        kernel.nodes.append(node)
        self.kernel_of[node] = kernel
        return kernel

    def finish(self) -> list[Kernel]:
        leaving = [node for node in self._graph.nodes if node.is_boundary]
        for node in (*self.launched, *leaving):
            self._note_reads(self.kernel_of.get(node), set(map(self.buffer, filter(None, node.inputs))))
        for kernel in self._kernels:
            kernel.reads = sorted(set(kernel.reads))
            kernel.writes = sorted(set(kernel.writes))
        return self._kernels

    def _note_reads(self, kernel: Kernel | None, values: Collection[str]) -> None:
        for value in values:
            producer = self._producing_kernel(value)
            if producer is kernel:
                continue
            if producer is not None:
                producer.writes.append(value)
            if kernel is not None:
                kernel.reads.append(value)

    def buffer(self, value: str) -> str:
        return self._buffers.get(value, value)

    def _producing_kernel(self, value: str) -> Kernel | None:
        producer = self._graph.producers.get(self.buffer(value))
        return None if producer is None else self.kernel_of.get(producer)
