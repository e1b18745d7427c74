"""Keeps the plans and reports of a folder's finished parts, so that an interrupted run can be taken up again."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from autocast.base.errors import UsageError
from autocast.base.log import logger
from autocast.base.version import VERSION
from autocast.flows.convert import Conversion, convert_model
from autocast.flows.measure import Request
from autocast.plan import Plan
from autocast.report.report import Report


@dataclass(frozen=True)
class Progress:
    folder: Path | None = None  # None keeps nothing
    state_of_the_inputs: str = ""

    def convert(self, request: Request) -> Conversion:
        if self.folder is None:
            return convert_model(request)
        asked = (request.source_name, request.options.to_dict(), request.fp32_interface, request.may_run)
        key = hashlib.sha256(repr((VERSION, self.state_of_the_inputs, asked)).encode()).hexdigest()[:16]
        plan_file, report_file = self.folder / f"{key}.plan.json", self.folder / f"{key}.report.json"
        with suppress(UsageError):  # there are none, or a kill left only the first
            plan, report = Plan.load(plan_file), Report.load(report_file)
            logger.info("%s was finished by an earlier run.", request.source_name)
            options = replace(request.options, opset=plan.options.opset, check_build=False, min_speedup=None)
            replayed = convert_model(replace(request, options=options, data=None, plan=plan))
            return replayed._replace(report=report)

        conversion = convert_model(request)
        self.folder.mkdir(exist_ok=True)
        conversion.plan.save(plan_file)
        conversion.report.save(report_file)
        return conversion


@contextmanager
def progress_towards(output: Path, inputs: list[Path]) -> Iterator[Progress]:
    """It lies beside the output until the run ends by itself. It holds while these inputs stay as they are."""
    folder = output.resolve().with_name(f".{output.resolve().name}.progress")
    states = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in inputs if path.exists()]
    try:
        yield Progress(folder, repr(states))
    except Exception:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)
