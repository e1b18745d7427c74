"""Predicts which of a graph's nodes a runtime runs together as one GPU kernel.

The time of a model depends on how many kernels it launches and on which tensors they pass through memory, and not on
its number of nodes. ``speed.py`` prices the kernels that this module finds. There are two kinds of runtime:

- ONNX Runtime launches one kernel for each node, Casts included, except where its optimiser knows a fixed pattern.
  ``separate_kernels`` lists those patterns, and ``tests/runtime/test_cuda.py`` compares them with the CUDA provider's.
- TensorRT compiles elementwise operators and Casts into the kernel before them. ``compiled_kernels`` models that.

On both, constants are folded, and reshapes and arithmetic on shapes launch nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from autocast.arrays import BFLOAT16, FLOAT, LOW_TYPES
from autocast.graph.dataflow import downstream, once_per_graph, outputs_of, reads_values, unlabelled
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import ADDING, QUANTIZING, SCALING, WEIGHT, Effect
from autocast.graph.patterns import (
    attention_blocks,
    before_casts,
    decomposed_gelus,
    decomposed_norms,
    gated_activations,
)

# The fusions of ONNX Runtime's optimiser


@once_per_graph
def _optimiser_fusions(graph: Graph) -> Iterator[list[Node]]:
    """Yield the groups of nodes that ONNX Runtime fuses for a GPU. Where two overlap, the later one counts."""
    for node in graph.nodes:
        if node.op == "MatMul":
            yield [node, *_scalings(graph, node), *_bias_of_a_gemm(graph, node)]
        elif node.op == "Conv" and all(map(graph.is_foldable, filter(None, node.inputs[1:]))):
            yield _with_channel_arithmetic(graph, node)
        elif node.op == "Softmax" and graph.float_type(node) != BFLOAT16:
            if graph.shape(node.inputs[0]) is not None or graph.has_fixed_inputs:  # BiasSoftmax needs the rank
                yield [node, *_feeder(graph, node.inputs[0], [node], "Add")]
        elif node.op == "Slice" and _has_fixed_shape(graph, node.inputs[0]):  # the parts of one tensor become a Split
            yield [other for other in graph.consumers(node.inputs[0]) if other.op == "Slice"]
        elif node.op == "LayerNormalization":
            yield [node, *_skip_before(graph, node.inputs[0], [node])]
        elif node.op == "Gelu":
            yield [node, *_bias_before(graph, node.inputs[0], [node])]
    for norm in decomposed_norms(graph):
        if norm.is_fused_by_onnx_runtime:
            casts = [graph.producers.get(value) for node in norm.nodes for value in node.inputs]
            own = [node for node in casts if node and node.op == "Cast" and _feeds_only(graph, node, norm.nodes)]
            fused = norm.nodes + own
            yield fused + (_skip_before(graph, before_casts(graph, norm.inputs[0]), fused) if norm.is_centred else [])
    for nodes in gated_activations(graph):
        if any(node.op == "Sigmoid" for node in nodes):  # SiLU, with the product that it gates
            gated = graph.real_consumers(nodes[0].outputs[0])
            yield nodes + (gated if [node.op for node in gated] == ["Mul"] else [])
    for gelu in decomposed_gelus(graph):
        if graph.float_type(gelu.nodes[0]) != BFLOAT16:
            yield gelu.nodes + _bias_before(graph, gelu.argument, gelu.nodes)


def skip_norms(graph: Graph) -> Iterator[list[Node]]:
    """Yield each norm with the residual Add and the bias before it, which ``--fuse`` makes one node at any shape."""
    single = [([node], node.inputs[0]) for node in graph.nodes if node.op in ("LayerNormalization", "RMSNormalization")]
    decomposed = [(norm.nodes, before_casts(graph, norm.inputs[0])) for norm in decomposed_norms(graph)]
    group_of = {node: group for group in _optimiser_fusions(graph) for node in group}
    for nodes, value in (*single, *decomposed):
        skip = graph.real_producer(value)
        if skip is not None and skip.op == "Add":
            biases = [bias for summand in skip.inputs for bias in _bias_before(graph, summand, [skip])]
            yield [*group_of.get(nodes[0], nodes), skip, *biases]


def _has_fixed_shape(graph: Graph, value: str) -> bool:
    """Whether the optimiser knows the tensor's shape.

    It folds shape arithmetic and infers again, so with fixed inputs it finds even the shapes that ONNX's inference
    loses.
    """
    return graph.static_shape(value) is not None or graph.has_fixed_inputs


def _feeds_only(graph: Graph, node: Node, consumers: Collection[Node]) -> bool:
    """Whether nothing but these consumers reads the node's result."""
    return set(graph.real_consumers(node.outputs[0])).issubset(consumers)


def _feeder(graph: Graph, value: str, consumers: Collection[Node], *ops: str) -> list[Node]:
    """Return a list of the tensor's producer, if it is one of ``ops`` and only these consumers read it."""
    node = graph.real_producer(value)
    return [node] if node is not None and node.op in ops and _feeds_only(graph, node, consumers) else []


def _bias_before(graph: Graph, value: str, activation: Collection[Node]) -> list[Node]:
    """Return the Add of a constant before an activation, unless that Add fuses with its MatMul into a Gemm."""
    adds = [add for add in _feeder(graph, value, activation, "Add") if any(map(graph.is_foldable, add.inputs))]
    products = [product for add in adds for name in add.inputs for product in _feeder(graph, name, adds, "MatMul")]
    return [] if any(_bias_of_a_gemm(graph, product) for product in products) else adds


def _skip_before(graph: Graph, value: str, norm: Collection[Node]) -> list[Node]:
    """Return the Add that fuses into SkipLayerNormalization. It must add two activations of one known shape."""
    for add in _feeder(graph, value, norm, "Add"):
        first, second = map(graph.shape, add.inputs)
        have_one_shape = graph.has_fixed_inputs or (first is not None and first == second and None not in first)
        if have_one_shape and not any(map(graph.is_foldable, add.inputs)):
            return [add]
    return []


def _with_channel_arithmetic(graph: Graph, convolution: Node) -> list[Node]:
    """Return a Conv with the BatchNormalization, Mul and Add nodes after it that fold into its weights."""
    channels, *others = graph.static_shape(convolution.inputs[WEIGHT]) or (0,)
    per_channel = (channels, *[1 for _ in others[1:]])
    chain = [convolution]
    while len(after := graph.real_consumers(chain[-1].outputs[0])) == 1 and _folds_into_conv(
        graph, after[0], per_channel
    ):
        chain += after
    return chain


def _folds_into_conv(graph: Graph, node: Node, per_channel: tuple[int, ...]) -> bool:
    if node.op not in ("BatchNormalization", "Mul", "Add") or not all(map(graph.is_foldable, node.inputs[1:])):
        return False
    shape = graph.static_shape(node.inputs[1])
    is_scalar_factor = node.op == "Mul" and shape == ()
    return node.op == "BatchNormalization" or is_scalar_factor or shape in (per_channel, (1, *per_channel))


def _scalings(graph: Graph, product: Node) -> list[Node]:
    """Return the Mul and Div nodes on either side of a MatMul that scale by one number, as FusedMatMul can."""
    neighbours = [node for value in product.inputs for node in _feeder(graph, value, [product], "Mul", "Div")]
    after = graph.real_consumers(product.outputs[0])
    neighbours += [node for node in after if node.effect in SCALING and len(after) == 1]
    return [node for node in neighbours if any(graph.single_number(value) is not None for value in node.inputs)]


def _bias_of_a_gemm(graph: Graph, product: Node) -> list[Node]:
    """Return the Add with which a MatMul becomes a Gemm. Its first operand must be a matrix or have a fixed shape."""
    operand, weight = product.inputs
    is_matrix = len(graph.shape(operand) or ()) == 2 or _has_fixed_shape(graph, operand)
    after = graph.real_consumers(product.outputs[0])
    is_biased = [node.op for node in after] == ["Add"] and any(map(graph.is_foldable, after[0].inputs))
    return after if is_matrix and is_biased and len(graph.shape(weight) or ()) == 2 else []


# Kernels

# The elementwise operators that TensorRT folds into the kernel of the MatMul or Conv before them.
_EPILOGUE = ADDING | SCALING | QUANTIZING | {Effect.CAST, Effect.BOUND, Effect.SIGN, Effect.SATURATE, Effect.POWER}
_EPILOGUE |= {Effect.ACTIVATE}


@dataclass(eq=False)
class Kernel:
    """Nodes that run in one launch, with the tensors that they read from and write to GPU memory."""

    nodes: list[Node] = field(default_factory=list)
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)

    @property
    def is_compute_bound(self) -> bool:
        return self.nodes[0].is_compute_bound


def separate_kernels(graph: Graph, fused_attention: Iterable[Sequence[Node]] = ()) -> Sequence[Kernel]:
    """Return ONNX Runtime's kernels. ``fused_attention`` holds further groups of nodes that each run as one."""
    group_of = {node: group for group in (*_optimiser_fusions(graph), *fused_attention) for node in group}
    grouping = _Grouping(graph)
    kernels: dict[Node, Kernel] = {}  # by a group's first node
    for node in grouping.launched:
        first = group_of[node][0] if node in group_of else node
        kernels[first] = grouping.put(node, kernels.get(first))
    return grouping.finish()


def compiled_kernels(graph: Graph, fused_attention: Sequence[Sequence[Node]]) -> Sequence[Kernel]:
    """Return TensorRT's kernels, given the attention blocks that it can fuse.

    Elementwise operators and Casts join the kernel before them. MatMuls that multiply one tensor by different weights,
    such as the projections of q, k and v, run as one.
    """
    if len(fused_attention) == len(attention_blocks(graph)):
        return _with_all_attention_fused(graph)
    return _compiled(graph, fused_attention)


def has_fp32_arithmetic(graph: Graph, node: Node) -> bool:
    """Whether a compute-bound node is FP32, with Casts from 16 bits before it and Casts to 16 bits after it.

    TensorRT runs that as one 16-bit kernel that accumulates in FP32.
    """
    if not node.is_compute_bound or graph.float_type(node) != FLOAT:
        return False
    sources = [graph.producers.get(value) for value in graph.fp32_among(node.inputs)]
    readers = graph.consumers(node.outputs[0])
    is_widened = all(cast and cast.op == "Cast" and graph.types.get(cast.inputs[0]) in LOW_TYPES for cast in sources)
    return is_widened and all(cast.op == "Cast" and graph.float_type(cast) in LOW_TYPES for cast in readers)


@once_per_graph
def _with_all_attention_fused(graph: Graph) -> list[Kernel]:
    """Return the kernels of the usual case, which is worth caching because the costs ask for it many times."""
    return _compiled(graph, attention_blocks(graph))


def _compiled(graph: Graph, fused_attention: Iterable[Sequence[Node]]) -> list[Kernel]:
    first_of_block = {node: block[0] for block in fused_attention for node in block}
    widened = [
        value for node in graph.nodes if has_fp32_arithmetic(graph, node) for value in graph.fp32_among(node.inputs)
    ]
    grouping = _Grouping(graph, free_casts={graph.producers[value] for value in widened})
    by_operand: dict[tuple[str, int | None], Kernel] = {}
    for node in grouping.launched:
        if node in first_of_block:
            grouping.put(node, grouping.kernel_of.get(first_of_block[node]))
        elif node.op == "MatMul" and graph.is_foldable(node.inputs[1]):
            operand = grouping.buffer(node.inputs[0]), graph.float_type(node)
            by_operand[operand] = grouping.put(node, by_operand.get(operand))
        elif node.is_compute_bound:
            grouping.put(node, None)
        else:
            previous = grouping.latest_kernel_before(node)
            joins = previous is not None and (not previous.is_compute_bound or node.effect in _EPILOGUE)
            grouping.put(node, previous if joins else None)
    return grouping.finish()


@once_per_graph
def _launched(graph: Graph) -> Iterator[Node]:
    """Yield the nodes that need a kernel. The others are folded, compute shapes, or move no data."""
    sources = unlabelled(graph.inputs) | unlabelled(outputs_of(n for n in graph.nodes if n.operator.is_random))
    varying = downstream(graph, sources, reads_values).nodes
    for node in graph.nodes:
        computes = not (node.is_boundary or node.bodies or _is_a_view(graph, node))
        if computes and node in varying and any(map(graph.is_float, node.operands)):
            yield node


def _is_a_view(graph: Graph, node: Node) -> bool:
    return node.effect is Effect.VIEW or graph.is_copy(node)


class _Grouping:
    """Collects nodes into kernels, and then works out which tensors pass through memory between the kernels.

    A view, or a Cast among ``free_casts``, launches nothing: its output shares the memory of its input.
    """

    def __init__(self, graph: Graph, free_casts: Container[Node] = ()) -> None:
        self._graph = graph
        self._launch_order: dict[Kernel, int] = {}
        self._buffers: dict[str, str] = {}
        self.kernel_of: dict[Node, Kernel] = {}
        self.launched = [node for node in _launched(graph) if node not in free_casts]
        for node in graph.nodes:
            if _is_a_view(graph, node) or node in free_casts:
                self._buffers[node.outputs[0]] = self.buffer(node.inputs[0])

    def buffer(self, value: str) -> str:
        """Return the tensor that owns this one's memory."""
        return self._buffers.get(value, value)

    def latest_kernel_before(self, node: Node) -> Kernel | None:
        """Return the last of the kernels that write the node's inputs."""
        kernels = [self._producing_kernel(value) for value in node.inputs]
        return max(filter(None, kernels), key=self._launch_order.__getitem__, default=None)

    def put(self, node: Node, kernel: Kernel | None) -> Kernel:
        """Add the node to the kernel, or to a new one if that is ``None``, and return the kernel."""
        kernel = self.kernel_of[node] = kernel or Kernel()
        self._launch_order.setdefault(kernel, len(self._launch_order))
        kernel.nodes.append(node)
        return kernel

    def finish(self) -> list[Kernel]:
        """Fill in each kernel's reads and writes, and return the kernels in the order of their launches."""
        boundaries = [node for node in self._graph.nodes if node.is_boundary]
        for node in (*self.launched, *boundaries):
            reader = self.kernel_of.get(node)
            for value in map(self.buffer, filter(None, node.inputs)):
                writer = self._producing_kernel(value)
                if writer is not None and writer is not reader:
                    writer.writes.add(value)
                if reader is not None and writer is not reader:
                    reader.reads.add(value)
        return list(self._launch_order)

    def _producing_kernel(self, value: str) -> Kernel | None:
        producer = self._graph.producers.get(self.buffer(value))
        return None if producer is None else self.kernel_of.get(producer)
