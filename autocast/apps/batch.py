"""Summarises a batch, as a table for people and as JSON for programs."""

from __future__ import annotations

import signal
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autocast import api, stored
from autocast.apps.jobs import Job, figures_if_unchanged, inputs_digest, write
from autocast.errors import EXIT_FAULT, ProviderError, brief, explain
from autocast.log import configure_logging, logger
from autocast.runtime import cluster
from autocast.runtime.child import Child, ChildCrashError

# Runs jobs, here or on Dask workers. Each job gets a child process, so that a crash fails that job alone.

_SECONDS_TO_CLEAN_UP = 10  # an interrupted job must first return from ONNX Runtime, and then removes its drafts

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


def run_job(job: Job) -> Outcome:
    """Run one job in a child process, and wait for its outcome."""
    started = time.monotonic()
    with Child(job.folder, seconds_to_clean_up=_SECONDS_TO_CLEAN_UP) as child:
        try:
            outcome = child.call(_convert, job)
        except ChildCrashError as crash:
            message = _crash_message(crash.exit_code)
            outcome = Outcome(job, FAILED, exit_code=crash.exit_code or EXIT_FAULT, message=message)
        except ProviderError as error:  # the child did not start
            outcome = Outcome(job, FAILED, exit_code=EXIT_FAULT, message=str(error))
    return replace(outcome, seconds=time.monotonic() - started, log=child.output)


def _convert(job: Job) -> Outcome:
    """Convert the job's model, and stamp the job as finished. This runs in the child."""
    arguments = dict(job.arguments)
    configure_logging(arguments.pop("log_level", "WARNING"))
    try:
        inputs = inputs_digest(job)
        report = api.convert(arguments.pop("onnx_path"), **arguments).report.to_dict()
        figures = {
            "passed": report["passed"],
            "error": report["error"],
            "warnings": report["warnings"],
            "low_share": report["totals"]["low_share"] if "totals" in report else None,  # a folder has no totals
        }
        write(job, inputs, figures)
    except Exception as error:
        exit_code, message = explain(error)
        return Outcome(job, FAILED, exit_code=exit_code, message=message)
    return Outcome(job, DONE, figures=figures)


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
        figures = figures_if_unchanged(job)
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


# Summarises a batch, as a table for people and as JSON for programs.

VERSION = 1
_HEADINGS = ("Job", "Output", "Status", "Error", "16-bit", "Seconds")


def _counts(outcomes: Sequence[Outcome]) -> dict[str, int]:
    counts = Counter(outcome.status for outcome in outcomes)
    return {status: counts[status] for status in (DONE, SKIPPED, FAILED)}


def _error_cell(outcome: Outcome) -> str:
    error = outcome.figures.get("error")
    if outcome.status == FAILED:
        text = ""
    elif error is None:
        text = "unverified"
    else:
        text = f"{float(error):.2g}"
    return text


def _row(outcome: Outcome) -> tuple[str, ...]:
    output = Path(outcome.job.arguments["output_path"]).name
    share = outcome.figures.get("low_share")
    share_cell = "" if share is None else f"{share:.1%}"
    seconds_cell = "" if outcome.status == SKIPPED else f"{outcome.seconds:.1f}"
    return str(outcome.job.number), output, outcome.status, _error_cell(outcome), share_cell, seconds_cell


def table(outcomes: Sequence[Outcome]) -> str:
    """A row for each job, then the message of each failure, then the totals."""
    rows = [_HEADINGS, *map(_row, outcomes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    for outcome in outcomes:
        if outcome.message:
            lines.append(f"Job {outcome.job.number} failed: {outcome.message}")
    totals = [f"{count} {status}" for status, count in _counts(outcomes).items()]
    lines.append(", ".join(totals))
    return "\n".join(lines)


def _job_entry(outcome: Outcome) -> dict[str, Any]:
    return {
        "job": outcome.job.number,
        "onnx_path": outcome.job.arguments["onnx_path"],
        "output_path": outcome.job.arguments["output_path"],
        "status": outcome.status,
        "exit_code": outcome.exit_code,
        "message": outcome.message,
        "seconds": round(outcome.seconds, 2),
        "passed": outcome.figures.get("passed"),
        "error": outcome.figures.get("error"),
        "low_share": outcome.figures.get("low_share"),
        "warnings": outcome.figures.get("warnings", []),
    }


def document(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The summary as a JSON document."""
    jobs = [_job_entry(outcome) for outcome in outcomes]
    return {**stored.header("batch", VERSION), **_counts(outcomes), "jobs": jobs}
