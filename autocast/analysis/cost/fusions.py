"""The nodes that ONNX Runtime's optimiser joins into one kernel for a GPU. Tests hold this against CUDA's."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from autocast.analysis.patterns.activations import gated_activations, spelled_out_gelus
from autocast.analysis.patterns.norms import before_casts, spelled_out_norms
from autocast.base.precision import BFLOAT16
from autocast.ir.dataflow import once_per_graph
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import SCALING, WEIGHT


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
