"""Summarises a batch, as a table for people and as JSON for programs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autocast.base import stored
from autocast.batch.run import DONE, FAILED, SKIPPED, Outcome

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
