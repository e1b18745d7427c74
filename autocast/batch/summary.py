"""The end of a batch: a table for people, and JSON for programs."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from autocast.base import stored
from autocast.batch.run import DONE, FAILED, SKIPPED, Outcome

VERSION = 1


def _counts(outcomes: Sequence[Outcome]) -> dict[str, int]:
    counts = Counter(outcome.status for outcome in outcomes)
    return {status: counts[status] for status in (DONE, SKIPPED, FAILED)}


def _row(outcome: Outcome) -> tuple[str, ...]:
    error, share = outcome.figures.get("error"), outcome.figures.get("low_share")
    verdict = "" if outcome.status == FAILED else "unverified" if error is None else f"{float(error):.2g}"
    return (
        str(outcome.job.number),
        os.path.basename(outcome.job.arguments["output_path"]),
        outcome.status,
        verdict + (" (too high)" if outcome.figures.get("passed") is False else ""),
        "" if share is None else f"{share:.1%}",
        "" if outcome.status == SKIPPED else f"{outcome.seconds:.1f}",
    )


def table(outcomes: Sequence[Outcome]) -> str:
    rows = [("Job", "Output", "Status", "Error", "16-bit", "Seconds"), *map(_row, outcomes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [f"Job {outcome.job.number} failed: {outcome.message}" for outcome in outcomes if outcome.message]
    return "\n".join([*lines, ", ".join(f"{count} {status}" for status, count in _counts(outcomes).items())])


def document(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    jobs = [
        {
            "job": outcome.job.number,
            "onnx_path": outcome.job.arguments["onnx_path"],
            "output_path": outcome.job.arguments["output_path"],
            "status": outcome.status,
            "exit_code": outcome.exit_code,
            "message": outcome.message,
            "seconds": round(outcome.seconds, 2),
            **{key: outcome.figures.get(key) for key in ("passed", "error", "low_share")},
            "warnings": outcome.figures.get("warnings", []),
        }
        for outcome in outcomes
    ]
    return {**stored.header("batch", VERSION), **_counts(outcomes), "jobs": jobs}
