"""The record of a conversion or a comparison. ``docs/formats.md`` describes its keys."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autocast.base import stored
from autocast.base.errors import UsageError
from autocast.base.files import AnyPath
from autocast.report.page import render
from autocast.report.summary import summary

VERSION = 2
_PAGE_SUFFIXES = (".html", ".htm")


def check_suffix(path: AnyPath) -> None:
    if Path(path).suffix.lower() not in (".json", *_PAGE_SUFFIXES):
        raise UsageError(f"--report: {path} must end in .json or .html, which says what to write.")


class Report:
    """Only ``passed``, ``error``, ``save``, ``load``, ``to_dict`` and ``str`` are public."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self._record: dict[str, Any] = stored.strict({**stored.header("report", VERSION), **record})

    @property
    def passed(self) -> bool | None:
        """Whether the result is within the tolerance, or ``None`` if it was not verified."""
        passed: bool | None = self._record["passed"]
        return passed

    @property
    def error(self) -> float | None:
        """The root mean square, over the feeds, of the worst output's relative error; or the metric's mean."""
        return None if self._record["error"] is None else float(self._record["error"])

    def to_dict(self) -> dict[str, Any]:
        """The report as it is saved in JSON."""
        return copy.deepcopy(self._record)

    def save(self, path: AnyPath) -> None:
        """Write the report to ``path``: as a page if that ends in .html, and JSON otherwise."""
        if Path(path).suffix.lower() in _PAGE_SUFFIXES:
            stored.write_text(path, render(self._record))
        else:
            stored.write_json(path, self._record)

    @staticmethod
    def load(path: AnyPath) -> Report:
        """Read the JSON report at ``path``, which this release or an earlier one wrote."""
        root = stored.read_json(path, "report", VERSION)
        if root["passed"].value is not None:
            root["passed"].of(bool)
            root["error"].number()
        elif root["error"].value is not None:
            root["error"].refuse("must be null where nothing was verified.")
        return Report(root.value)

    def __str__(self) -> str:
        """The summary that the command line prints."""
        return summary(self._record)

    def __repr__(self) -> str:
        return f"Report(passed={self.passed}, error={self.error})"
