"""Groups a graph's nodes into the kernels that a runtime would launch."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from autocast.arrays import BFLOAT16, FLOAT, LOW_TYPES
from autocast.graph.dataflow import downstream, once_per_graph, outputs_of, reads_values, unlabelled
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import ADDING, HEAVY, QUANTIZING, SCALING, WEIGHT, Effect
from autocast.graph.patterns import (
    attention_blocks,
    before_casts,
    gated_activations,
    spelled_out_gelus,
    spelled_out_norms,
)

# The nodes that ONNX Runtime's optimiser joins into one kernel for a GPU. Tests hold this against CUDA's.


@once_per_graph
def optimiser_fusions(graph: Graph) -> Iterator[list[Node]]:
    """Groups of nodes. Where two overlap, the later one counts."""
    for node in graph.nodes:
        if node.op == "MatMul":
            yield [node, *_scalings(graph, node), *_bias_of_a_gemm(graph, node)]
        elif node.op == "Conv" and all(map(graph.is_foldable, filter(None, node.inputs[1:]))):
            yield _with_channel_arithmetic(graph, node)
        elif node.op == "Softmax" and graph.float_type(node) != BFLOAT16 and _has_known_rank(graph, node.inputs[0]):
            yield [node, *_only_before(graph, node.inputs[0], [node], "Add")]
        elif node.op == "Slice" and _has_fixed_shape(graph, node.inputs[0]):  # the parts of one tensor become a Split
            yield [other for other in graph.consumers(node.inputs[0]) if other.op == "Slice"]
        elif node.op == "LayerNormalization":
            yield [node, *_skip_before(graph, node.inputs[0], [node])]
        elif node.op == "Gelu":
            yield [node, *_bias_before(graph, node.inputs[0], [node])]
    for norm in spelled_out_norms(graph):
        if norm.is_fused_by_onnx_runtime:
            casts = [graph.producers.get(value) for node in norm.nodes for value in node.inputs]
            own = [node for node in casts if node and node.op == "Cast" and _feeds_only(graph, node, norm.nodes)]
            fused = norm.nodes + own
            yield fused + (_skip_before(graph, before_casts(graph, norm.inputs[0]), fused) if norm.is_centred else [])
    for nodes in gated_activations(graph):
        if any(node.op == "Sigmoid" for node in nodes):  # SiLU, with the product that it gates
            gated = graph.real_consumers(nodes[0].outputs[0])
            yield nodes + (gated if [node.op for node in gated] == ["Mul"] else [])
    for gelu in spelled_out_gelus(graph):
        if graph.float_type(gelu.nodes[0]) != BFLOAT16:
            yield gelu.nodes + _bias_before(graph, gelu.argument, gelu.nodes)


def skip_norms(graph: Graph) -> Iterator[list[Node]]:
    """Yield each norm with the residual Add and the bias before it, which a fuser makes one node of at any shape."""
    single = [([node], node.inputs[0]) for node in graph.nodes if node.op in ("LayerNormalization", "RMSNormalization")]
    spelled_out = [(norm.nodes, before_casts(graph, norm.inputs[0])) for norm in spelled_out_norms(graph)]
    group_of = {node: group for group in optimiser_fusions(graph) for node in group}
    for nodes, value in (*single, *spelled_out):
        skip = graph.real_producer(value)
        if skip is not None and skip.op == "Add":
            biases = [bias for summand in skip.inputs for bias in _bias_before(graph, summand, [skip])]
            yield [*group_of.get(nodes[0], nodes), skip, *biases]


def _has_fixed_shape(graph: Graph, value: str) -> bool:
    """The optimiser folds shapes and infers again, so from fixed inputs it finds all that ONNX's inference loses."""
    return graph.static_shape(value) is not None or graph.has_fixed_inputs


def _has_known_rank(graph: Graph, value: str) -> bool:
    return graph.shape(value) is not None or graph.has_fixed_inputs


def _feeds_only(graph: Graph, node: Node, consumers: Collection[Node]) -> bool:
    return set(graph.real_consumers(node.outputs[0])).issubset(consumers)


def _only_before(graph: Graph, value: str, consumers: Collection[Node], *ops: str) -> list[Node]:
    """The value's producer, if it has one of these operators and no other consumers."""
    node = graph.real_producer(value)
    return [node] if node is not None and node.op in ops and _feeds_only(graph, node, consumers) else []


def _bias_before(graph: Graph, value: str, activation: Collection[Node]) -> list[Node]:
    """The Add of a constant before an activation, unless a Gemm has taken it."""
    adds = [add for add in _only_before(graph, value, activation, "Add") if any(map(graph.is_foldable, add.inputs))]
    products = [product for add in adds for name in add.inputs for product in _only_before(graph, name, adds, "MatMul")]
    return [] if any(_bias_of_a_gemm(graph, product) for product in products) else adds


def _skip_before(graph: Graph, value: str, norm: Collection[Node]) -> list[Node]:
    """The Add of two activations, known to have one shape, that only a LayerNorm reads."""
    for add in _only_before(graph, value, norm, "Add"):
        first, second = map(graph.shape, add.inputs)
        have_one_shape = graph.has_fixed_inputs or (first is not None and first == second and None not in first)
        if have_one_shape and not any(map(graph.is_foldable, add.inputs)):
            return [add]
    return []


def _with_channel_arithmetic(graph: Graph, convolution: Node) -> list[Node]:
    """A Conv and the batch norms, factors and shifts after it, which go into its weights."""
    channels, *others = graph.static_shape(convolution.inputs[WEIGHT]) or (0,)
    per_channel = (channels, *[1 for _ in others[1:]])
    chain = [convolution]
    while len(after := graph.real_consumers(chain[-1].outputs[0])) == 1 and _folds(graph, after[0], per_channel):
        chain += after
    return chain


def _folds(graph: Graph, node: Node, per_channel: tuple[int, ...]) -> bool:
    if node.op not in ("BatchNormalization", "Mul", "Add") or not all(map(graph.is_foldable, node.inputs[1:])):
        return False
    shape = graph.static_shape(node.inputs[1])
    is_scalar_factor = node.op == "Mul" and shape == ()
    return node.op == "BatchNormalization" or is_scalar_factor or shape in (per_channel, (1, *per_channel))


def _scalings(graph: Graph, product: Node) -> list[Node]:
    """The products with a single number on either side of a MatMul."""
    neighbours = [node for value in product.inputs for node in _only_before(graph, value, [product], "Mul", "Div")]
    after = graph.real_consumers(product.outputs[0])
    neighbours += [node for node in after if node.effect in SCALING and len(after) == 1]
    return [node for node in neighbours if any(graph.single_number(value) is not None for value in node.inputs)]


def _bias_of_a_gemm(graph: Graph, product: Node) -> list[Node]:
    """A MatMul and its bias become a Gemm if the operand is a matrix, or has a fixed shape."""
    operand, weight = product.inputs
    is_matrix = len(graph.shape(operand) or ()) == 2 or _has_fixed_shape(graph, operand)
    after = graph.real_consumers(product.outputs[0])
    is_biased = [node.op for node in after] == ["Add"] and any(map(graph.is_foldable, after[0].inputs))
    return after if is_matrix and is_biased and len(graph.shape(weight) or ()) == 2 else []


# Groups a graph's nodes into the kernels that a runtime would launch.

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
