"""The record of a conversion or a comparison. ``docs/formats.md`` describes its keys."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from autocast import stored
from autocast.errors import UsageError
from autocast.files import AnyPath
from autocast.report.summary import summary

# A report as one offline HTML page.


def render(record: Mapping[str, Any]) -> str:
    files = resources.files("autocast.report")
    page, style, script = ((files / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js"))
    # With no "<" in the data, no name from the model can end the script element that holds it.
    data = json.dumps(record, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return Template(page).substitute(style=style, script=script, data=data)


# The record of a conversion or a comparison. ``docs/formats.md`` describes its keys.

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
        record = stored.read_document(path, "report", VERSION)
        with stored.naming(path):
            if record.get("passed", "") is not None:
                stored.convert(record.get("passed"), bool, "passed")
                stored.convert(record.get("error"), float, "error")
            elif record.get("error", "") is not None:
                raise UsageError("'error' must be null where nothing was verified.")
        return Report(record)

    def __str__(self) -> str:
        """The summary that the command line prints."""
        return summary(self._record)

    def __repr__(self) -> str:
        return f"Report(passed={self.passed}, error={self.error})"
