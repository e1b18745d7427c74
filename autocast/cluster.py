"""Runs tasks on Dask workers: local ones, one for each GPU, or those of an existing scheduler."""

from __future__ import annotations

import logging
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any, TypeVar

from autocast.base.errors import AutocastError, ProviderError, UsageError, brief

T = TypeVar("T")

PATIENCE_SECONDS = 20.0  # how long to wait for a worker, as while a dead one is restarted
_LOOPBACK = "127.0.0.1"
_GPU = {"GPU": 1}
_NO_GPU_WORKER = "has the resource GPU=1. Start one with 'dask worker ADDRESS --resources GPU=1'"


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [device for device in listed.split(",") if device.strip() not in ("", "-1")]
    if shutil.which("nvidia-smi") is None:
        return []
    found = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return found.stdout.split() if found.returncode == 0 else []


class Pool:
    def __init__(self, client: Any) -> None:
        self._client = client

    def size(self, needs_gpu: bool) -> int:
        """How many workers can take such a task. Dask would keep it pending for ever if none can."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
            if able := sum(not needs_gpu or worker["resources"].get("GPU", 0) >= 1 for worker in workers):
                return able
            if time.monotonic() > deadline:
                lack = _NO_GPU_WORKER if workers else "is running. Start the workers first"
                raise ProviderError(f"No worker of the scheduler {self._client.scheduler.address} {lack}.")
            time.sleep(0.2)

    def as_completed(
        self, function: Callable[..., T], tasks: Sequence[tuple[Any, ...]], needs_gpu: Sequence[bool]
    ) -> Iterator[tuple[int, T | BaseException]]:
        """Each task's number, with its result or what it died of."""
        from distributed import wait

        for kind in set(needs_gpu):
            self.size(kind)
        pending = {
            self._client.submit(function, *arguments, pure=False, resources=_GPU if gpu else None): number
            for number, (arguments, gpu) in enumerate(zip(tasks, needs_gpu, strict=True))
        }
        while pending:
            with suppress(TimeoutError), self._client.as_current():
                wait(list(pending), timeout=2, return_when="FIRST_COMPLETED")
            finished = [future for future in pending if future.done()]
            for future in finished:
                try:
                    outcome = future.result(timeout=PATIENCE_SECONDS)
                except TimeoutError:
                    continue  # its worker died with the result, and the task runs again
                except Exception as error:
                    outcome = error
                yield pending.pop(future), outcome
            if not finished:
                self.size(all(needs_gpu[number] for number in pending.values()))

    def results(self, function: Callable[..., T], tasks: Sequence[tuple[Any, ...]], needs_gpu: bool) -> list[T]:
        """Every task's result, in order. The first failure ends them all."""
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
    if workers is not None and scheduler is not None:
        raise UsageError("--workers starts a cluster, and --scheduler uses one that exists. Give one of them.")
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise UsageError(f"--workers must be 1 or more, not {workers}.")
    if find_spec("distributed") is None:
        raise UsageError("--workers and --scheduler need Dask. Install onnx-autocast with its extra 'cluster'.")
    from distributed import Client

    with ExitStack() as stack:
        address = scheduler if workers is None else stack.enter_context(_local_cluster(workers, needs_gpu))
        try:
            client = stack.enter_context(Client(address, timeout=PATIENCE_SECONDS, set_as_default=False))
        except (OSError, ValueError) as error:
            raise UsageError(f"--scheduler: cannot reach {scheduler}: {brief(error)}. Check the address.") from error
        yield Pool(client)


@contextmanager
def _local_cluster(count: int, needs_gpu: bool) -> Iterator[Any]:
    from distributed import Nanny, Scheduler, SpecCluster

    gpus = visible_gpus()
    if needs_gpu and count > len(gpus):
        raise ProviderError(
            f"--workers {count} needs a GPU for each worker, but {len(gpus)} are visible. "
            "Ask for fewer workers, or list cpu among the providers."
        )
    # Without an explicit address, Dask's status pages would listen on every interface.
    private = {"host": _LOOPBACK, "dashboard_address": f"{_LOOPBACK}:0", "dashboard": False}
    with tempfile.TemporaryDirectory(prefix="autocast-", ignore_cleanup_errors=True) as folder:
        common = {
            **private,
            "nthreads": 1,
            "memory_limit": 0,
            "local_directory": folder,
            "silence_logs": logging.CRITICAL,
        }
        specs = {number: {"cls": Nanny, "options": dict(common)} for number in range(count)}
        for spec, gpu in zip(specs.values(), gpus, strict=False):
            spec["options"] |= {"resources": _GPU, "env": {"CUDA_VISIBLE_DEVICES": gpu}}
        scheduler = {"cls": Scheduler, "options": {**private, "port": 0}}
        with SpecCluster(workers=specs, scheduler=scheduler, silence_logs=logging.CRITICAL) as cluster:
            yield cluster
