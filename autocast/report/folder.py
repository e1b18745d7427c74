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
        "passed": passed,
        "error": None if passed is None else max(errors),
        "tolerance": reports[0]["tolerance"],
        "not_verified": f"{', '.join(unverified)} could not be verified" if unverified else None,
        "warnings": [*warnings, *own_warnings],
        "links": [link._asdict() for link in links],
        "parts": parts,
    }
