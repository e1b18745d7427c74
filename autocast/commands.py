"""Carries out the commands of the command line. Each has a function of its name, which returns the exit code.

The work is done by ``api.py`` and ``apps/``. This module adds what only the command line has: default names for the
output files, and a summary on stdout. ``cli.py`` calls a function with the parsed arguments as keywords.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from autocast import api, parsing
from autocast.config import Options
from autocast.errors import EXIT_FAULT, EXIT_TOLERANCE, OutputError, UsageError, brief, counted, printable
from autocast.files import check_outputs, default_output
from autocast.plan import FolderPlan, Plan
from autocast.result import Result


def convert(**arguments: Any) -> int:
    convert_and_summarise(**arguments)
    return 0


def convert_and_summarise(onnx_path: str, output_path: str | None, **arguments: Any) -> Result:
    """Convert and print the summary. By default the output is named after its type, which a plan may set."""
    if output_path is None:
        options = Options.of(low_precision_type=arguments["low_precision_type"])
        if arguments["plan"] is not None:
            is_folder = os.path.isdir(onnx_path)
            options = (FolderPlan if is_folder else Plan).load(arguments["plan"]).options
        output_path = str(default_output(onnx_path, options.precision.name))
    result = api.convert(onnx_path, output_path=output_path, **arguments)
    _print(result.report)
    return result


def compare(**arguments: Any) -> int:
    report = api.compare(**arguments)
    _print(report)
    if arguments["calibration_data"] is None and not Options.among(arguments).has_own_criteria:
        return 0 if _holds_on_random_inputs(report.to_dict()) else EXIT_TOLERANCE
    return 0 if report.passed else EXIT_TOLERANCE


def _holds_on_random_inputs(record: dict[str, Any]) -> bool:
    """Return whether every model ran and none failed, which is all that a comparison without data can show."""
    if record["kind"] == "folder":
        return all(_holds_on_random_inputs(part["report"]) for part in record["parts"])
    return record["passed"] is not False and record["verification"] is not None


def compare_application(
    original: str, converted: str, command: list[str], report: list[str] | None, **options: Any
) -> int:
    from autocast.apps import application as applications

    reports = _json_reports(report, "an application")
    models = [Path(original), Path(converted)]
    check_outputs(reports, [*models, *(file for model in models for file in model.rglob("*")), *map(Path, command)])
    verdict = applications.compare_application(Path(original), Path(converted), command, Options.of(**options))
    for path in reports:
        verdict.save(path)
    _print(verdict)
    return 0 if verdict.passed else EXIT_TOLERANCE


def calibrate(onnx_path: str, output_path: str | None, **arguments: Any) -> int:
    if output_path is None:
        shard = "" if arguments["shard"] is None else f".{parsing.parse_shard(arguments['shard']).first}"
        output_path = str(default_output(onnx_path, f"statistics{shard}", ".json"))
    statistics = api.calibrate(onnx_path, output_path=output_path, **arguments)
    seen = f"{counted(statistics.samples, 'sample')} in {counted(statistics.feeds, 'feed')}"
    _print(f"Calibrated {onnx_path} on {seen}, and wrote {output_path}")
    return 0


def emulate(model: str, output_path: str | None, target: str | None, gpu: str | None) -> int:
    output_path = output_path or str(default_output(model, "emulated"))
    api.emulate(model, output_path, target=target, gpu=gpu)
    _print(f"Wrote {output_path}, the emulation of {model}. It is for measuring accuracy on a CPU, not speed.")
    return 0


def batch(jobs: str, report: list[str] | None, shard: str | None, workers: int | None, scheduler: str | None) -> int:
    from autocast.apps.batch import FAILED, run_jobs, save_summary, summary_table
    from autocast.apps.jobs import PATH_KEYS, read_jobs

    first, step = (0, 1) if shard is None else parsing.parse_shard(shard)
    all_jobs = read_jobs(Path(jobs))
    reports = _json_reports(report, "a batch", " A job's 'report' key takes .html.")
    job_files = [path for job in all_jobs for path in job.paths(*PATH_KEYS)]
    check_outputs(reports, [Path(jobs), *job_files])
    outcomes = run_jobs(all_jobs[first::step], workers, scheduler)
    for path in reports:
        save_summary(outcomes, path)
    _print(summary_table(outcomes))
    has_failure = any(outcome.status == FAILED for outcome in outcomes)
    return EXIT_FAULT if has_failure else 0


def _json_reports(given: list[str] | None, subject: str, hint: str = "") -> list[Path]:
    reports = [Path(path) for path in given or ()]
    if any(path.suffix.lower() != ".json" for path in reports):
        raise UsageError(f"--report of {subject} is JSON, so its name must end in .json.{hint}")
    return reports


def _print(summary: object) -> None:
    """Print to stdout, with any control characters escaped, because names come from the model."""
    try:
        print("\n".join(map(printable, str(summary).split("\n"))), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again as it exits
        if isinstance(error, BrokenPipeError):
            raise
        raise OutputError(f"Cannot write the summary to stdout: {brief(error)}. All files are written.") from error
