"""A report as one offline HTML page."""

from __future__ import annotations

import json
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any


def render(record: Mapping[str, Any]) -> str:
    files = resources.files("autocast.report")
    page, style, script = ((files / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js"))
    # With no "<" in the data, no name from the model can end the script element that holds it.
    data = json.dumps(record, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return Template(page).substitute(style=style, script=script, data=data)
