"""The public ``Report``, which is written as JSON, as an offline HTML page, as Markdown, or as a terminal's summary.

``build.py`` makes the record of a conversion or a comparison, in the schema of ``schema.py``.
``speed.py`` adds the estimated speed-up, and ``advice.py`` derives the warnings and the refusals from a record.
Nothing in this folder runs or converts a model.
"""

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
from autocast.report.schema import VERSION, Record, parse
from autocast.report.summary import markdown, summary

_PAGE_SUFFIXES = (".html", ".htm")


def check_suffix(path: AnyPath) -> None:
    """Refuse a path whose suffix does not say which form of report to write."""
    if Path(path).suffix.lower() not in (".json", ".md", *_PAGE_SUFFIXES):
        raise UsageError(f"--report: {path} must end in .json, .html or .md, which says what to write.")


class Report:
    """Only ``passed``, ``error``, ``save``, ``load``, ``to_dict`` and ``str`` are public."""

    def __init__(self, document: Record | Mapping[str, Any]) -> None:
        # The document is kept as it came, so a stored report loses no key when it is saved again.
        self._document: dict[str, Any] = stored.to_document("report", VERSION, document)
        self._record = parse(self._document)

    @property
    def passed(self) -> bool | None:
        """Whether the result is within the tolerance, or ``None`` if it was not verified."""
        return self._record.passed

    @property
    def error(self) -> float | None:
        """The root mean square, over the feeds, of the worst output's relative error; or the metric's mean."""
        return self._record.error

    def to_dict(self) -> dict[str, Any]:
        """Return the report as it is saved in JSON."""
        return copy.deepcopy(self._document)

    def save(self, path: AnyPath) -> None:
        """Write the report to ``path``: as a page for .html, as Markdown for .md, and otherwise as JSON."""
        if Path(path).suffix.lower() in _PAGE_SUFFIXES:
            stored.write_text(path, _page(self._record))
        elif Path(path).suffix.lower() == ".md":
            stored.write_text(path, markdown(self._record))
        else:
            stored.write_json(path, self._document)

    @staticmethod
    def load(path: AnyPath) -> Report:
        """Read the JSON report at ``path``, which this release or an earlier one wrote."""
        document = stored.read_document(path, "report", VERSION)
        with stored.naming(path):
            return Report(document)

    def __str__(self) -> str:
        """Return the summary that the command line prints."""
        return summary(self._record)

    def __repr__(self) -> str:
        return f"Report(passed={self.passed}, error={self.error})"


def _page(record: Record) -> str:
    """Return one HTML file that holds the record, and the script that shows it."""
    files = resources.files("autocast.report")
    page, style, script = ((files / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js"))
    # With no "<" in the data, no name from the model can end the script element that holds it.
    data = json.dumps(stored.to_document("report", VERSION, record), separators=(",", ":")).replace("<", "\\u003c")
    return Template(page).substitute(style=style, script=script, data=data)
