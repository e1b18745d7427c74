"""Loads a model whose weights are on disk into ONNX Runtime or TensorRT, to calibrate or verify it.

A conversion loads many variants of one model and runs each only a few times, so loading can cost more than running.
``on_runtime`` therefore chooses the session's settings from the model and the number of feeds: whether to optimise the
graph, to prepack the weights, and to run two feeds at once. It also adapts the copy that it runs to the execution
provider. None of these changes reaches a saved model.
"""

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
from autocast.graph.operators import COMPUTE_BOUND, QUANTIZING, Effect, operator
from autocast.graph.weights import Weights
from autocast.runtime.providers import CPU, Backend, signature
from autocast.runtime.session import Session, Tuning
from autocast.runtime.tensorrt import Engine, EngineSettings
from autocast.system import THREADS, map_ahead, thread_pool

# Tied embeddings

_LARGE_WEIGHT = 1 << 20  # elements
_CONTRIB_DOMAIN = "com.microsoft"


def with_fused_transposes(model: ModelProto) -> ModelProto:
    """Replace each ``MatMul(x, Transpose(W))`` of a large weight by ``FusedMatMul(x, W, transB=1)``.

    Language models with tied embeddings have this pattern, and the CPU provider would keep a transposed copy of their
    largest weight.
    """
    weight_of = _transposed_weights(model.graph)
    if not any(_is_fusable(node, weight_of) for node in model.graph.node):
        return model
    model = protos.copy_of(model)
    for node in model.graph.node:
        if _is_fusable(node, weight_of):
            node.op_type = "FusedMatMul"
            node.domain = _CONTRIB_DOMAIN
            node.input[1] = weight_of[node.input[1]]
            node.attribute.append(helper.make_attribute("transB", 1))
    read = {value for node in protos.all_nodes(model) for value in node.input}
    read |= {output.name for scope in protos.scopes(model.graph) for output in scope.output}
    unread = weight_of.keys() - read
    protos.remove_named(model.graph.node, {node.name for node in model.graph.node if unread.intersection(node.output)})
    protos.import_domain(model, _CONTRIB_DOMAIN)
    return model


def _transposed_weights(graph: GraphProto) -> dict[str, str]:
    """Map each value that is the transpose of a large FP32 matrix to that matrix."""
    matrices = [tensor for tensor in graph.initializer if len(tensor.dims) == 2 and tensor.data_type == FLOAT]
    large = {tensor.name for tensor in matrices if math.prod(tensor.dims) >= _LARGE_WEIGHT}
    transposes = [node for node in graph.node if node.op_type == "Transpose" and not node.domain]
    swaps = [node for node in transposes if protos.attribute(node, "perm", [1, 0]) == [1, 0]]
    return {node.output[0]: node.input[0] for node in swaps if node.input[0] in large}


def _is_fusable(node: NodeProto, weight_of: dict[str, str]) -> bool:
    return node.op_type == "MatMul" and not node.domain and node.input[1] in weight_of


# When to optimise

# Up to these sizes, a graph is optimised always, for a faster kernel, and for many runs or a folded weight.
_FEW_NODES, _MANY_NODES, _MOST_NODES = 300, 2500, 20_000
_MANY_RUNS = 200
_RANK_OF_AN_IMAGE_KERNEL = 4


def is_worth_optimising(model: ModelProto, runs: int) -> bool:
    """Whether ONNX Runtime's graph optimiser is likely to save more time than it takes.

    Its time grows faster than the graph does, and our probes and Casts between the nodes prevent most of its fusions.
    """
    nodes = list(protos.all_nodes(model))
    if len(nodes) > _MOST_NODES:
        return False
    if len(nodes) <= _FEW_NODES or runs >= _MANY_RUNS:
        return True
    shapes = {tensor.name: tuple(tensor.dims) for scope in protos.scopes(model.graph) for tensor in scope.initializer}
    if len(nodes) <= _MANY_NODES and any(_gets_a_faster_kernel(node, shapes) for node in nodes):
        return True
    large = {name for name, shape in shapes.items() if math.prod(shape) >= _LARGE_WEIGHT}
    # Any other reader of a large weight, such as a Transpose, is folded once instead of running on every call.
    readers = [node for node in nodes if not large.isdisjoint(node.input)]
    return any(operator(node.op_type).effect not in {*COMPUTE_BOUND, Effect.SELECT} for node in readers)


def _gets_a_faster_kernel(node: NodeProto, shapes: dict[str, tuple[int, ...]]) -> bool:
    """Whether the optimiser gives a 2-D Conv a blocked layout, or dequantizes a weight only once."""
    if node.op_type == "Conv":
        return len(shapes.get(node.input[1], ())) == _RANK_OF_AN_IMAGE_KERNEL
    return operator(node.op_type).effect in QUANTIZING


# Loading

_PLUGIN_DOMAIN = "trt.plugins"

# Prepacking the weights doubles their memory. Measured on four transformers: 32 runs are too few to save time.
_FEWEST_RUNS_TO_PACK, _MOST_BYTES_TO_PACK = 48, 1 << 30


class LoadedModel:
    """A model that is ready to run.

    With a ``pool``, it runs two feeds at a time. Probes and Casts use one core each, so a single run would leave a CPU
    partly idle.
    """

    def __init__(self, run: Callable[[Feed], Outputs], pool: ThreadPoolExecutor | None = None) -> None:
        self.run = run
        self._pool = pool

    def run_each(self, feeds: Iterable[Feed]) -> Iterator[Outputs | RunError]:
        """Yield for each feed, in order, its outputs or the error of its run."""
        if self._pool is None:
            return map(self._attempt, feeds)
        return map_ahead(self._pool, self._attempt, feeds)

    def _attempt(self, feed: Feed) -> Outputs | RunError:
        try:
            return self.run(feed)
        except RunError as error:
            return error


def with_plugin_domain(model: ModelProto) -> ModelProto:
    """Return a copy with every unknown operator in the one domain where ONNX Runtime looks for TensorRT plugins."""

    def has_schema(op: str, opset: int, domain: str) -> bool:
        return signature(domain, op, opset) is not None

    return protos.with_unknown_operators_in(_PLUGIN_DOMAIN, model, has_schema)


def _without_declared_shapes(model: ModelProto) -> ModelProto:
    """Return a copy without declared shapes, which exporters sometimes get wrong.

    ONNX Runtime shares buffers between tensors of the same declared shape, so a wrong one breaks the nodes that we add.
    """
    model = protos.copy_of(model)
    for scope in protos.scopes(model.graph):
        del scope.value_info[:]
    for output in model.graph.output:
        protos.forget_shape(output.type)
    return model


@contextmanager
def on_runtime(model: ModelProto, weights: Weights, backend: Backend, feeds: int = 1) -> Iterator[LoadedModel]:
    """Load a model in ONNX Runtime. ``feeds`` is the number of runs that the caller expects to make."""
    if any(provider.kind == "trt" for provider in backend.providers):
        model = with_plugin_domain(model)
    else:
        model = _without_declared_shapes(model)
    if backend.providers == (CPU,):
        model = with_fused_transposes(model)
    is_tuned = feeds > 1 and not backend.unoptimised
    # A seeded generator moves on with each run, so the runs must keep their order.
    is_random = any(operator(node.op_type).is_random for node in protos.all_nodes(model))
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
    """Build a TensorRT engine from the model, by way of a temporary file."""
    with tempfile.TemporaryDirectory(prefix="autocast-") as folder:
        path = Path(folder) / "model.onnx"
        save.save(model, weights, path, external_data=False)
        with closing(Engine(path, settings)) as engine:
            yield LoadedModel(engine.run)
