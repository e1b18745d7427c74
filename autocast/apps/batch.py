"""Runs the jobs of ``autocast batch``, and summarises their outcomes.

``jobs.py`` reads the jobs and knows which are up to date. The others run here in turn, or on Dask workers. Either way
each job gets a child process of its own, so that a crash in ONNX Runtime or an out-of-memory kill fails that job alone.

The summary is a table for people, and a JSON file for programs, which ``docs/formats.md`` describes.
"""

from __future__ import annotations

import signal
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec.structs import asdict

from autocast import api, stored
from autocast.apps.jobs import Figures, Job, figures_if_unchanged, inputs_digest, write_stamp
from autocast.errors import EXIT_FAULT, AutocastError, ProviderError, brief, explain
from autocast.log import configure_logging, logger
from autocast.report import Report
from autocast.report.summary import size_in_words
from autocast.runtime import cluster
from autocast.runtime.child import Child, ChildCrashError

_VERSION = 1
_HEADINGS = ("Job", "Output", "Status", "Error", "Est. speed-up", "Weights", "16-bit", "Seconds")
# An interrupted job must first return from ONNX Runtime, and then removes its temporary files.
_SECONDS_TO_CLEAN_UP = 10

DONE, SKIPPED, FAILED = "done", "skipped", "failed"


@dataclass(frozen=True)
class Outcome:
    job: Job
    status: str
    seconds: float = 0.0
    figures: Figures = field(default_factory=Figures)
    exit_code: int = 0
    message: str | None = None
    log: str = ""


def _run_job(job: Job) -> Outcome:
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
        figures = _figures(api.convert(arguments.pop("onnx_path"), **arguments).report)
        write_stamp(job, inputs, figures)
    except Exception as error:
        exit_code, message = explain(error)
        refused = error.report if isinstance(error, AutocastError) else None
        figures = Figures() if refused is None else _figures(refused)
        return Outcome(job, FAILED, figures=figures, exit_code=exit_code, message=message)
    return Outcome(job, DONE, figures=figures)


def _figures(report: Report) -> Figures:
    """Return the main figures of a model's or a folder's report."""
    record = report.to_dict()
    models = [part["report"] for part in record["parts"]] if record["kind"] == "folder" else [record]
    return Figures(
        passed=report.passed,
        error=report.error,
        low_share=None if record["kind"] == "folder" else record["totals"]["low_share"],
        warnings=record["warnings"],
        estimated_speedups={speed["runtime"]: speed["estimated_speedup"] for speed in record["speed"]},
        weight_bytes=sum(model["totals"]["weight_bytes"]["after"] for model in models),
    )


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
    finished = map(_run_job, todo) if is_local else _run_on_workers(todo, workers, scheduler)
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
            for number, outcome in pool.as_completed(_run_job, tasks, needs_gpu):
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


# The summary


def _counts(outcomes: Sequence[Outcome]) -> dict[str, int]:
    counts = Counter(outcome.status for outcome in outcomes)
    return {status: counts[status] for status in (DONE, SKIPPED, FAILED)}


def _row(outcome: Outcome) -> tuple[str, ...]:
    output = Path(outcome.job.arguments["output_path"]).name
    figures = outcome.figures
    no_error = "" if outcome.status == FAILED else "unverified"
    error = no_error if figures.error is None else f"{figures.error:.2g}"
    share = "" if figures.low_share is None else f"{figures.low_share:.1%}"
    seconds = "" if outcome.status == SKIPPED else f"{outcome.seconds:.1f}"
    speedups = " and ".join(f"{speedup:.2f}x" for speedup in figures.estimated_speedups.values())
    size = "" if figures.weight_bytes is None else size_in_words(figures.weight_bytes)
    return str(outcome.job.number), output, outcome.status, error, speedups, size, share, seconds


def summary_table(outcomes: Sequence[Outcome]) -> str:
    """Return a row for each job, then the message of each failure, then the totals."""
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


def save_summary(outcomes: Sequence[Outcome], path: Path) -> None:
    jobs = [
        {
            "job": outcome.job.number,
            "onnx_path": outcome.job.arguments["onnx_path"],
            "output_path": outcome.job.arguments["output_path"],
            "status": outcome.status,
            "exit_code": outcome.exit_code,
            "message": outcome.message,
            "seconds": round(outcome.seconds, 2),
            **asdict(outcome.figures),
        }
        for outcome in outcomes
    ]
    stored.write_json(path, {**stored.header("batch", _VERSION), **_counts(outcomes), "jobs": jobs})
