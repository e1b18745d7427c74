"""Opens a graph for running, on ONNX Runtime or TensorRT."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from onnx import ModelProto

from autocast.base.arrays import Feed, Outputs
from autocast.base.errors import RunError
from autocast.base.threads import THREADS, map_ahead, thread_pool
from autocast.ir import protos, save
from autocast.ir.operators import operator
from autocast.ir.running.optimising import is_worth_optimising
from autocast.ir.running.transposes import with_fused_transposes
from autocast.ir.weights import Weights
from autocast.runtime.providers import CPU, Backend
from autocast.runtime.schemas import signature
from autocast.runtime.session import Session, Tuning
from autocast.runtime.tensorrt import Engine, EngineSettings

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
