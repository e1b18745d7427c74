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
from typing import Any

from autocast import cluster
from autocast.base.errors import ProviderError, brief
from autocast.base.log import logger
from autocast.batch import stamps
from autocast.batch.jobs import Job

DONE, SKIPPED, FAILED = "done", "skipped", "failed"


@dataclass(frozen=True)
class Outcome:
    job: Job
    status: str
    seconds: float = 0.0
    figures: dict[str, Any] = field(default_factory=dict)
    exit_code: int = 0
    message: str | None = None
    log: str = ""


def run_job(job: Job) -> Outcome:
    started = time.monotonic()
    command = [sys.executable, "-m", "autocast.batch.child"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log) as child,
    ):
        assert child.stdin is not None and child.stdout is not None
        child.stdin.write(json.dumps(asdict(job)).encode() + b"\n")
        child.stdin.flush()
        lines, code = child.stdout.read().splitlines(), child.wait()
        log.seek(0)
        logged = log.read().decode(errors="replace").strip()
    seconds = time.monotonic() - started
    try:
        answer = json.loads(lines[-1])
        if "figures" in answer:
            return Outcome(job, DONE, seconds, answer["figures"], log=logged)
        return Outcome(job, FAILED, seconds, **answer["failure"], log=logged)
    except (IndexError, ValueError, TypeError, KeyError):
        return Outcome(job, FAILED, seconds, exit_code=code or 1, message=_death(code), log=logged)


def _death(code: int) -> str:
    if code >= 0:
        return f"Its process ended with exit code {code} before it was done."
    cause = ", perhaps for want of memory" if -code == getattr(signal, "SIGKILL", None) else ""
    return f"Its process was killed by signal {-code} ({signal.strsignal(-code)}){cause}."


def run_jobs(jobs: Sequence[Job], workers: int | None, scheduler: str | None) -> list[Outcome]:
    outcomes = {}
    for job in jobs:
        if (figures := stamps.figures_if_unchanged(job)) is not None:
            outcomes[job.number] = Outcome(job, SKIPPED, figures=figures)
    todo = [job for job in jobs if job.number not in outcomes]
    logger.info("%d of %d jobs to run.", len(todo), len(jobs))
    is_local = not todo or (workers is None and scheduler is None)
    for outcome in map(run_job, todo) if is_local else _on_workers(todo, workers, scheduler):
        outcomes[outcome.job.number] = outcome
        for line in outcome.log.splitlines():
            logger.info("job %d: %s", outcome.job.number, line)
        source = outcome.job.arguments["onnx_path"]
        logger.info("[%d/%d] job %d %s: %s", len(outcomes), len(jobs), outcome.job.number, outcome.status, source)
    return [outcomes[job.number] for job in jobs]


def _on_workers(jobs: Sequence[Job], workers: int | None, scheduler: str | None) -> Iterator[Outcome]:
    needs_gpu, waiting = [job.needs_gpu for job in jobs], dict(enumerate(jobs))
    with cluster.connect(workers, scheduler, needs_gpu=any(needs_gpu)) as pool:
        try:
            for number, outcome in pool.as_completed(run_job, [(job,) for job in jobs], needs_gpu):
                job = waiting.pop(number)
                if isinstance(outcome, BaseException):
                    outcome = Outcome(job, FAILED, exit_code=1, message=f"Its workers died: {brief(outcome)}.")
                yield outcome
        except (ProviderError, OSError) as error:
            if len(waiting) == len(jobs) and isinstance(error, ProviderError):
                raise
            yield from (Outcome(job, FAILED, exit_code=1, message=f"{brief(error)}.") for job in waiting.values())
