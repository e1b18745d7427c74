"""The report of a folder: one verdict, and each part's own report."""

from __future__ import annotations

from collections.abc import Sequence

from autocast.recorder.index import Link
from autocast.report.record import Section


def folder_record(
    original: str, converted: str, parts: Sequence[Section], links: Sequence[Link], warnings: Sequence[str]
) -> Section:
    """A folder passes only if every part does."""
    reports = [part["report"] for part in parts]
    unverified = [part["name"] for part in parts if part["report"]["passed"] is None]
    errors = [float(report["error"]) for report in reports if report["error"] is not None]
    passed = None if unverified else True
    if any(report["passed"] is False for report in reports):
        passed = False
    own_warnings = [f"{part['name']}: {text}" for part in parts for text in part["report"]["warnings"]]
    return {
        "kind": "folder",
        "original": original,
        "converted": converted,
        "speed": _speed(parts),
        "passed": passed,
        "error": None if passed is None else max(errors),
        "tolerance": reports[0]["tolerance"],
        "not_verified": f"{', '.join(unverified)} could not be verified" if unverified else None,
        "warnings": [*warnings, *own_warnings],
        "links": [link._asdict() for link in links],
        "parts": parts,
    }


def _speed(parts: Sequence[Section]) -> list[Section]:
    """The whole application's, on the runtimes that have every part. Without a recording each part counts once."""
    is_recorded = any(part["calls"] for part in parts)
    counts = [part["calls"] if is_recorded else 1 for part in parts]
    seconds = [{entry["runtime"]: entry["estimated_seconds"] for entry in part["report"]["speed"]} for part in parts]
    entries = []
    for runtime in (name for name in seconds[0] if all(name in own for own in seconds)):
        before, after = (
            sum(count * own[runtime][side] for count, own in zip(counts, seconds, strict=True))
            for side in ("before", "after")
        )
        entries.append({"runtime": runtime, "estimated_speedup": before / after if after else 1.0})
    return entries
