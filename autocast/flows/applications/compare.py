"""The flow of ``compare ... -- COMMAND``: two runs as the application is, and one on the converted models."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from autocast.base.errors import UsageError, listing
from autocast.base.log import keeping_warnings, logger, warn, warnings_so_far
from autocast.calibration.identity import model_fingerprint
from autocast.emulation.model import emulate
from autocast.flows.applications.lines import differences
from autocast.flows.applications.runs import Run, first_parting, run
from autocast.flows.compare import check_pair, main_format
from autocast.flows.folders.compare import paired_parts
from autocast.flows.folders.contents import Contents
from autocast.ir import save
from autocast.ir.graph import Graph
from autocast.options import Options
from autocast.recorder.digests import model_digest
from autocast.report.report import Report
from autocast.runtime.providers import described, select
from autocast.targets.target import target_named
from autocast.transforms.interface import with_fp32_interface, with_interface_of
from autocast.transforms.prepare.normalize import load_graph
from autocast.transforms.prepare.settle import load_original

_MOST_DIFFERENCES = 100  # in the report


class _Pair(NamedTuple):
    name: str
    original: Graph
    converted: Graph


def compare_application(original: Path, converted: Path, command: Sequence[str], options: Options) -> Report:
    with keeping_warnings(), tempfile.TemporaryDirectory(prefix="autocast-") as scratch_name:
        scratch = Path(scratch_name)
        pairs = _pairs(original, converted)
        tolerance = _tolerance(options, pairs)
        device = None if options.device is None else described(select([options.device]).providers[0])

        plain = _plain_run(command, scratch, pairs, tolerance)
        calls = Counter(digest for digest, _ in plain.calls())
        unused = [pair.name for digest, pair in pairs.items() if digest not in calls]
        if unused:
            warn(f"The application never ran {listing(unused)}, so that is not judged.")
        logger.info("Running the application on the converted models")
        swaps = {digest: _stand_in(pair, scratch / f"{digest}.onnx", options) for digest, pair in pairs.items()}
        swapped = run(command, scratch / "converted", swaps, device)

        found = differences(plain.lines, swapped.lines, tolerance)
        lines = max(len(plain.lines), len(swapped.lines))
        error = 1.0 if swapped.exit_code else min(len(found) / lines, 1.0)
        parting = first_parting(plain, swapped, tolerance)
        return Report(
            {
                "kind": "application",
                "original": str(original),
                "converted": str(converted),
                "command": list(command),
                "method": "emulation" if options.device is None else str(options.device),
                "passed": not swapped.exit_code and error <= tolerance,
                "error": error,
                "tolerance": tolerance,
                "failure": _failure(swapped) if swapped.exit_code else None,
                "lines": lines,
                "differing_lines": len(found),
                "differences": [each._asdict() for each in found[:_MOST_DIFFERENCES]],
                "first_parting": parting
                and {"model": pairs[parting.digest].name, "call": parting.call, "what": parting.what},
                "calls": {pair.name: calls[digest] for digest, pair in pairs.items()},
                "warnings": warnings_so_far(),
            }
        )


def _pairs(original: Path, converted: Path) -> dict[str, _Pair]:
    """By the digests of the originals."""
    if original.is_dir() or converted.is_dir():
        contents = Contents.read(original) if original.is_dir() else None
        if contents is None or not converted.is_dir():
            raise UsageError(f"{original} and {converted} must be two models or two folders.")
        results = paired_parts(contents, converted)
        pairs = {original / name: _Pair(name, graph, results[name]) for name, graph in contents.models.items()}
    else:
        pairs = {original: _Pair(original.name, load_original(original), load_graph(converted))}
    for pair in pairs.values():
        check_pair(pair.original, pair.converted, f"the converted {pair.name}")
    by_digest: dict[str, _Pair] = {}
    for path, pair in pairs.items():
        first = by_digest.setdefault(model_digest(path), pair)
        if first is not pair and model_fingerprint(first.original) != model_fingerprint(pair.original):
            raise UsageError(
                f"{first.name} and {pair.name} differ only in their weights' files, so they cannot be told apart. "
                "Save each with its weights in NAME.onnx.data."
            )
    return by_digest


def _tolerance(options: Options, pairs: Mapping[str, _Pair]) -> float:
    if isinstance(options.tolerance, Mapping):
        raise UsageError("An application prints lines, not outputs, so --tolerance cannot name one. Give one number.")
    formats = [main_format(pair.converted, pair.name) for pair in pairs.values()]
    return options.tolerance or max(each.default_tolerance for each in formats)


def _plain_run(command: Sequence[str], scratch: Path, pairs: Mapping[str, _Pair], tolerance: float) -> Run:
    """The run to compare with. It must use the models, print something, and do so again."""
    runs = []
    for name in ("first", "second"):
        logger.info("Running the application as it is, for the %s time", name)
        runs.append(latest := run(command, scratch / name, dict.fromkeys(pairs)))
        if latest.exit_code:
            raise UsageError(f"The application fails on the original models: {_failure(latest)}.")
        if next(latest.calls(), None) is None:
            raise UsageError(
                f"The application ran none of {listing(pair.name for pair in pairs.values())}. It must open those "
                "very bytes with ONNX Runtime's Python package, and Python must not be given -E, -I or -S."
            )
        if not latest.lines:
            raise UsageError("The application prints nothing, so there is nothing to compare. Print its results.")
    for line, first, second in differences(runs[0].lines, runs[1].lines, tolerance):
        raise UsageError(
            f"The application does not repeat itself: line {line} is {first!r:.80} and then {second!r:.80}. "
            "Seed it, and print times to stderr."
        )
    return runs[0]


def _stand_in(pair: _Pair, path: Path, options: Options) -> str:
    """Write the converted model with the original's interface; without a device, as its emulation."""
    if options.device is None:
        graph = emulate(pair.converted, target_named(options.target).arithmetic, options.seed)
    else:
        graph = with_fp32_interface(pair.converted)
    graph = with_interface_of(graph, pair.original)
    save.save(graph.proto, graph.weights, path, external_data=False)
    return str(path)


def _failure(failed: Run) -> str:
    words = f", after '{failed.last_words:.300}'" if failed.last_words else ""
    return f"it exits with {failed.exit_code}{words}"
