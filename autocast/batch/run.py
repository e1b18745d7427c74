"""Runs jobs, each in a process of its own, here or on Dask workers."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from autocast.base.errors import EXIT_FAULT, ProviderError, brief
from autocast.base.log import logger
from autocast.batch import stamps
from autocast.batch.jobs import Job
from autocast.runtime import cluster

DONE = "done"
SKIPPED = "skipped"
FAILED = "failed"


@dataclass(frozen=True)
class Outcome:
    job: Job
    status: str
    seconds: float = 0.0
    figures: dict[str, Any] = field(default_factory=dict)
    exit_code: int = 0
    message: str | None = None
    log: str = ""


class _ChildOutput(NamedTuple):
    return_code: int  # negative for the signal that killed it
    stdout: bytes
    log: str


def run_job(job: Job) -> Outcome:
    """Run one job in a child process, whose last line of output is its answer."""
    started = time.monotonic()
    child = _run_child(job)
    seconds = time.monotonic() - started
    try:
        answer = json.loads(child.stdout.splitlines()[-1])
        if "figures" in answer:
            return Outcome(job, DONE, seconds, answer["figures"], log=child.log)
        return Outcome(job, FAILED, seconds, **answer["failure"], log=child.log)
    except (IndexError, ValueError, TypeError, KeyError):  # it ended without an answer
        message = _crash_message(child.return_code)
        return Outcome(job, FAILED, seconds, exit_code=child.return_code or EXIT_FAULT, message=message, log=child.log)


def _run_child(job: Job) -> _ChildOutput:
    command = [sys.executable, "-m", "autocast.batch.child"]
    with (
        tempfile.TemporaryFile() as log_file,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log_file) as child,
    ):
        assert child.stdin is not None and child.stdout is not None
        child.stdin.write(json.dumps(asdict(job)).encode() + b"\n")
        child.stdin.flush()  # and leave it open: the child stops when it closes
        stdout = child.stdout.read()
        return_code = child.wait()
        log_file.seek(0)
        log = log_file.read().decode(errors="replace").strip()
    return _ChildOutput(return_code, stdout, log)


def _crash_message(return_code: int) -> str:
    if return_code >= 0:
        return f"Its process ended with exit code {return_code} before it was done."
    signal_number = -return_code
    is_sigkill = signal_number == getattr(signal, "SIGKILL", None)  # Windows has none
    cause = ", perhaps for want of memory" if is_sigkill else ""
    return f"Its process was killed by signal {signal_number} ({signal.strsignal(signal_number)}){cause}."


def run_jobs(jobs: Sequence[Job], workers: int | None, scheduler: str | None) -> list[Outcome]:
    """Run the jobs whose outputs are not up to date, and return the outcome of every job, in order."""
    outcomes = {}
    for job in jobs:
        figures = stamps.figures_if_unchanged(job)
        if figures is not None:
            outcomes[job.number] = Outcome(job, SKIPPED, figures=figures)
    todo = [job for job in jobs if job.number not in outcomes]
    logger.info("%d of %d jobs to run.", len(todo), len(jobs))
    is_local = not todo or (workers is None and scheduler is None)
    finished = map(run_job, todo) if is_local else _run_on_workers(todo, workers, scheduler)
    for outcome in finished:
        job = outcome.job
        outcomes[job.number] = outcome
        for line in outcome.log.splitlines():
            logger.info("job %d: %s", job.number, line)
        source = job.arguments["onnx_path"]
        logger.info("[%d/%d] job %d %s: %s", len(outcomes), len(jobs), job.number, outcome.status, source)
    return [outcomes[job.number] for job in jobs]


def _run_on_workers(jobs: Sequence[Job], workers: int | None, scheduler: str | None) -> Iterator[Outcome]:
    """Yield outcomes as the jobs finish. If the cluster is lost on the way, the unfinished jobs fail."""
    tasks = [(job,) for job in jobs]
    needs_gpu = [job.needs_gpu for job in jobs]
    unfinished = dict(enumerate(jobs))
    with cluster.connect(workers, scheduler, needs_gpu=any(needs_gpu)) as pool:
        try:
            for number, outcome in pool.as_completed(run_job, tasks, needs_gpu):
                job = unfinished.pop(number)
                if isinstance(outcome, BaseException):
                    yield Outcome(job, FAILED, exit_code=EXIT_FAULT, message=f"Its workers died: {brief(outcome)}.")
                else:
                    yield outcome
        except (ProviderError, OSError) as error:
            none_finished = len(unfinished) == len(jobs)
            if none_finished and isinstance(error, ProviderError):
                raise
            for job in unfinished.values():
                yield Outcome(job, FAILED, exit_code=EXIT_FAULT, message=f"{brief(error)}.")
