"""Runs tasks on Dask workers, for ``--workers`` and ``--scheduler``.

``connect`` starts a local cluster with at most one GPU for each worker, or connects to an existing scheduler. A task
that needs a GPU asks for the Dask resource ``GPU=1``. Dask keeps a task pending for ever if no worker can take it, so
``Pool`` watches the workers while it waits, and raises an error when no suitable one is left.
"""

from __future__ import annotations

import atexit
import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from autocast.errors import AutocastError, ProviderError, UsageError, brief
from autocast.log import logger
from autocast.runtime.child import Child
from autocast.runtime.providers import visible_gpus

T = TypeVar("T")

PATIENCE_SECONDS = 20.0  # how long to wait for a worker, as while a dead one is restarted
_WORKER_POLL_SECONDS = 0.2
_TASK_POLL_SECONDS = 2
_SECONDS_TO_CLOSE = 15  # Dask gives each worker 5 seconds to stop before it kills the worker
_LOOPBACK = "127.0.0.1"
_ONE_GPU = {"GPU": 1}  # as a Dask resource


class Finished(NamedTuple, Generic[T]):
    number: int  # the task's position in the list of tasks
    outcome: T | BaseException  # its result, or the error that ended it


class Pool:
    """The workers of one Dask scheduler."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def size(self, needs_gpu: bool) -> int:
        """Return how many workers can take a task. If there is none, wait a while for one, and then raise."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
            suitable = [worker for worker in workers if not needs_gpu or worker["resources"].get("GPU", 0) >= 1]
            if suitable:
                return len(suitable)
            if time.monotonic() > deadline:
                break
            time.sleep(_WORKER_POLL_SECONDS)
        no_worker = f"No worker of the scheduler {self._client.scheduler.address}"
        if not workers:
            raise ProviderError(f"{no_worker} is running. Start the workers first.")
        raise ProviderError(
            f"{no_worker} has the resource GPU=1. Start one with 'dask worker ADDRESS --resources GPU=1'."
        )

    def as_completed(
        self, function: Callable[..., T], tasks: Sequence[tuple[Any, ...]], needs_gpu: Sequence[bool]
    ) -> Iterator[Finished[T]]:
        """Call ``function`` with each task's arguments, and yield the tasks as they finish."""
        from distributed import wait

        for on_gpu in set(needs_gpu):
            self.size(on_gpu)  # raises if no worker can take such a task
        pending: dict[Any, int] = {}  # the number of each future's task
        for number, (arguments, on_gpu) in enumerate(zip(tasks, needs_gpu, strict=True)):
            resources = _ONE_GPU if on_gpu else None
            future = self._client.submit(function, *arguments, pure=False, resources=resources)
            pending[future] = number
        while pending:
            with suppress(TimeoutError), self._client.as_current():
                wait(list(pending), timeout=_TASK_POLL_SECONDS, return_when="FIRST_COMPLETED")
            finished = [future for future in pending if future.done()]
            for future in finished:
                try:
                    outcome = future.result(timeout=PATIENCE_SECONDS)
                except Exception as error:
                    if isinstance(error, TimeoutError) and future.status != "error":
                        continue  # its worker died with the result, and the task runs again
                    outcome = error
                yield Finished(pending.pop(future), outcome)
            if not finished:
                all_need_gpu = all(needs_gpu[number] for number in pending.values())
                self.size(all_need_gpu)  # raises if no worker is left for any of them

    def results(self, function: Callable[..., T], tasks: Sequence[tuple[Any, ...]], needs_gpu: bool) -> list[T]:
        """Return every task's result, in order. The first failure raises."""
        found: dict[int, T] = {}
        for number, outcome in self.as_completed(function, tasks, [needs_gpu] * len(tasks)):
            if isinstance(outcome, AutocastError):
                raise outcome
            if isinstance(outcome, BaseException):
                raise AutocastError(f"A worker failed: {brief(outcome)}.") from outcome
            found[number] = outcome
        return [found[number] for number in range(len(tasks))]


@contextmanager
def connect(workers: int | None, scheduler: str | None, *, needs_gpu: bool) -> Iterator[Pool]:
    """Yield a pool of ``workers`` new local workers, or of the workers at the address ``scheduler``."""
    if workers is not None and scheduler is not None:
        raise UsageError("--workers starts a cluster, and --scheduler uses one that exists. Give one of them.")
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise UsageError(f"--workers must be 1 or more, not {workers}.")
    if find_spec("distributed") is None:
        raise UsageError("--workers and --scheduler need Dask. Install onnx-autocast with its extra 'cluster'.")
    from distributed import Client

    with ExitStack() as stack:
        address = scheduler
        if workers is not None:
            address = stack.enter_context(_local_cluster(workers, needs_gpu))
        try:
            client = stack.enter_context(Client(address, timeout=PATIENCE_SECONDS, set_as_default=False))
        except (OSError, ValueError) as error:
            raise UsageError(f"--scheduler: cannot reach {scheduler}: {brief(error)}. Check the address.") from error
        yield Pool(client)


@contextmanager
def _local_cluster(count: int, needs_gpu: bool) -> Iterator[str]:
    """Run a scheduler and its workers in a child process, and yield the scheduler's address.

    Dask starts workers with ``multiprocessing``. In the caller's process that would run the caller's script again,
    import from the current folder and change ``os.environ``.
    """
    gpus = visible_gpus()
    if needs_gpu and count > len(gpus):
        raise ProviderError(
            f"--workers {count} needs a GPU for each worker, but {len(gpus)} are visible. "
            "Ask for fewer workers, or list cpu among the providers."
        )
    child = Child(Path.cwd(), seconds_to_clean_up=_SECONDS_TO_CLOSE)
    with tempfile.TemporaryDirectory(prefix="autocast-", ignore_cleanup_errors=True) as folder, child:
        yield child.call(_start_cluster, count, gpus, folder)
    for line in child.output.splitlines():
        logger.info("worker: %s", line)


def _start_cluster(count: int, gpus: Sequence[str], folder: str) -> str:
    """Start a cluster that lasts until this process exits, and return its address."""
    from distributed import Nanny, Scheduler, SpecCluster

    # Without an explicit address, the status pages of Dask 2026.11 would listen on every network interface.
    loopback_only = {"host": _LOOPBACK, "dashboard_address": f"{_LOOPBACK}:0", "dashboard": False}
    workers = {}
    for number in range(count):
        options = dict(loopback_only, nthreads=1, memory_limit=0, local_directory=folder, silence_logs=logging.CRITICAL)
        if number < len(gpus):
            options["resources"] = _ONE_GPU
            options["env"] = {"CUDA_VISIBLE_DEVICES": gpus[number]}
        workers[number] = {"cls": Nanny, "options": options}
    scheduler = {"cls": Scheduler, "options": {**loopback_only, "port": 0}}
    cluster = SpecCluster(workers=workers, scheduler=scheduler, silence_logs=logging.CRITICAL)
    atexit.register(cluster.close)
    return str(cluster.scheduler_address)
