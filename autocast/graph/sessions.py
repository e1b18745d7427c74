"""Opens a graph for running, on ONNX Runtime or TensorRT."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, helper

from autocast.arrays import FLOAT, Feed, Outputs
from autocast.errors import RunError
from autocast.graph import protos, save
from autocast.graph.operators import HEAVY, QUANTIZING, Effect, operator
from autocast.graph.weights import Weights
from autocast.runtime.providers import CPU, Backend, signature
from autocast.runtime.session import Session, Tuning
from autocast.runtime.tensorrt import Engine, EngineSettings
from autocast.system import THREADS, map_ahead, thread_pool

# Spares the CPU provider a transposed copy of a large weight, as language models with tied embeddings have.

LARGE_WEIGHT = 1 << 20  # elements
_DOMAIN = "com.microsoft"


def with_fused_transposes(model: ModelProto) -> ModelProto:
    """The model with ``FusedMatMul(x, W, transB=1)`` for each ``MatMul(x, Transpose(W))`` of a large weight."""
    weight_of = _transposed_weights(model.graph)
    if not any(_is_fusable(node, weight_of) for node in model.graph.node):
        return model
    model = protos.copy_of(model)
    for node in model.graph.node:
        if _is_fusable(node, weight_of):
            node.op_type = "FusedMatMul"
            node.domain = _DOMAIN
            node.input[1] = weight_of[node.input[1]]
            node.attribute.append(helper.make_attribute("transB", 1))
    _remove_unread(model, set(weight_of))
    if _DOMAIN not in protos.opsets(model):
        model.opset_import.add(domain=_DOMAIN, version=1)
    return model


def _transposed_weights(graph: GraphProto) -> dict[str, str]:
    """For each tensor that is the transpose of a large FP32 matrix, that matrix."""
    matrices = [tensor for tensor in graph.initializer if len(tensor.dims) == 2 and tensor.data_type == FLOAT]
    large = {tensor.name for tensor in matrices if math.prod(tensor.dims) >= LARGE_WEIGHT}
    transposes = [node for node in graph.node if node.op_type == "Transpose" and not node.domain]
    swaps = [node for node in transposes if protos.attribute(node, "perm", [1, 0]) == [1, 0]]
    return {node.output[0]: node.input[0] for node in swaps if node.input[0] in large}


def _is_fusable(node: NodeProto, weight_of: dict[str, str]) -> bool:
    return node.op_type == "MatMul" and not node.domain and node.input[1] in weight_of


def _remove_unread(model: ModelProto, values: set[str]) -> None:
    """Remove the producers of those of ``values`` that nothing reads."""
    read = {value for node in protos.all_nodes(model) for value in node.input}
    read |= {output.name for scope in protos.scopes(model.graph) for output in scope.output}
    unread = values - read
    protos.remove_named(model.graph.node, {node.name for node in model.graph.node if unread.intersection(node.output)})


# Whether ONNX Runtime's graph optimiser saves more time than it takes.
#
# Its time grows faster than the graph, and the probes and Casts between the nodes prevent most of its fusions.

_FEW_NODES, _MANY_NODES, _MOST_NODES = 300, 2500, 20_000
_MANY_RUNS = 200
_RANK_OF_AN_IMAGE_KERNEL = 4


def is_worth_optimising(model: ModelProto, runs: int) -> bool:
    nodes = list(protos.all_nodes(model))
    if len(nodes) > _MOST_NODES:
        return False
    if len(nodes) <= _FEW_NODES or runs >= _MANY_RUNS:
        return True
    shapes = {tensor.name: tuple(tensor.dims) for scope in protos.scopes(model.graph) for tensor in scope.initializer}
    if len(nodes) <= _MANY_NODES and any(_gets_a_quicker_form(node, shapes) for node in nodes):
        return True
    large = {name for name, shape in shapes.items() if math.prod(shape) >= LARGE_WEIGHT}
    return any(_would_be_folded(node) for node in nodes if not large.isdisjoint(node.input))


def _gets_a_quicker_form(node: NodeProto, shapes: dict[str, tuple[int, ...]]) -> bool:
    """An image's Conv gets a blocked layout, and a quantized weight is dequantized only once."""
    if node.op_type == "Conv":
        return len(shapes.get(node.input[1], ())) == _RANK_OF_AN_IMAGE_KERNEL
    return operator(node.op_type).effect in QUANTIZING


def _would_be_folded(reader_of_a_weight: NodeProto) -> bool:
    return operator(reader_of_a_weight.op_type).effect not in {*HEAVY, Effect.SELECT}


# Opens a graph for running, on ONNX Runtime or TensorRT.

_PLUGIN_DOMAIN = "trt.plugins"

# Packing weights for the CPU copies them, and pays off only over several runs.
_FEWEST_RUNS_TO_PACK, _MOST_BYTES_TO_PACK = 8, 1 << 30


class LoadedModel:
    """With a ``pool``, it runs two feeds at a time: probes and Casts use one core each, so that keeps a CPU busier."""

    def __init__(self, run: Callable[[Feed], Outputs], pool: ThreadPoolExecutor | None = None) -> None:
        self.run = run
        self._pool = pool

    def run_each(self, feeds: Iterable[Feed]) -> Iterator[Outputs | RunError]:
        """The outputs for each feed, in order, or how its run failed."""
        if self._pool is None:
            return map(self._attempt, feeds)
        return map_ahead(self._pool, self._attempt, feeds)

    def _attempt(self, feed: Feed) -> Outputs | RunError:
        try:
            return self.run(feed)
        except RunError as error:
            return error


def with_plugin_domain(model: ModelProto) -> ModelProto:
    """A copy with every unknown operator in the one domain where ONNX Runtime looks for TensorRT plugins."""
    model = protos.copy_of(model)
    opsets = protos.opsets(model)
    for node in protos.all_nodes(model):
        if signature(node.domain, node.op_type, opsets.get(node.domain, 1)) is None:
            node.domain = _PLUGIN_DOMAIN
    if _PLUGIN_DOMAIN not in opsets:
        model.opset_import.add(domain=_PLUGIN_DOMAIN, version=1)
    return model


def _without_declared_shapes(model: ModelProto) -> ModelProto:
    """ONNX Runtime shares buffers between tensors by these shapes, so a wrong one breaks the nodes that we add."""
    model = protos.copy_of(model)
    for scope in protos.scopes(model.graph):
        del scope.value_info[:]
    for output in model.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    return model


@contextmanager
def on_runtime(model: ModelProto, weights: Weights, backend: Backend, feeds: int = 1) -> Iterator[LoadedModel]:
    """Load a model in ONNX Runtime. ``feeds`` is how many are going to be run in a row."""
    if any(provider.kind == "trt" for provider in backend.providers):
        model = with_plugin_domain(model)
    else:
        model = _without_declared_shapes(model)
    if backend.providers == (CPU,):
        model = with_fused_transposes(model)
    ops = {node.op_type for node in protos.all_nodes(model)}
    is_tuned = feeds > 1 and not backend.unoptimised
    # A seeded generator moves on with each run, so the runs must keep their order.
    is_random = any(operator(op).is_random for op in ops)
    is_parallel = is_tuned and backend.providers == (CPU,) and not is_random
    tuning = Tuning(
        optimise=not backend.unoptimised and is_worth_optimising(model, feeds),
        pack=is_tuned and feeds >= _FEWEST_RUNS_TO_PACK and save.bytes_on_disk(model, weights) <= _MOST_BYTES_TO_PACK,
        pool_memory=feeds > 1,
        concurrent_runs=THREADS if is_parallel else 1,
    )
    with closing(Session(*save.for_runtime(model, weights), backend, tuning)) as session, thread_pool() as pool:

        def run(feed: Feed) -> Outputs:
            weights.check_unchanged()
            return session.run(feed)

        try:
            yield LoadedModel(run, pool if is_parallel else None)
        finally:
            session.interrupt()


@contextmanager
def on_tensorrt(model: ModelProto, weights: Weights, settings: EngineSettings) -> Iterator[LoadedModel]:
    with tempfile.TemporaryDirectory(prefix="autocast-") as folder:
        path = Path(folder) / "model.onnx"
        save.save(model, weights, path, external_data=False)
        with closing(Engine(path, settings)) as engine:
            yield LoadedModel(engine.run)
