"""Implements ``compare ORIGINAL CONVERTED -- COMMAND``, which judges converted models by a whole application.

Small errors of single calls can add up when an application feeds its models' outputs back, as a sampler or a decoder
does. So the application itself is run several times, with the hooks of ``recorder/swapping.py`` inside it:

1. On the originals. Each call also runs on the converted model, and the calls that differ most are recorded.
2. On the originals again, to show that the application is deterministic, and to note near ties between top scores.
3. On the converted models.
4. Only if generated text may have diverged at a near tie: on the converted models, with such ties decided as in run 2.

The application passes if it prints the same lines as in run 2, within the tolerance. Its output may hide a fault, so
each converted model must also pass the load check, and have no gross error on the calls that run 1 recorded.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autocast.apps.folder_files import Contents
from autocast.apps.folders import paired_parts
from autocast.apps.record import environment_for
from autocast.apps.text_diff import differences
from autocast.arrays import Feed
from autocast.comparison import check_pair, main_format
from autocast.config import Options
from autocast.data.columns import Source, inputs_of
from autocast.data.feeds import Feeds
from autocast.data.recordings import Recording
from autocast.errors import CalibrationDataError, ModelError, UsageError, brief, cannot_run, listing
from autocast.graph import save
from autocast.graph.graph import Graph
from autocast.log import keeping_warnings, logger, warn, warnings_so_far
from autocast.passes.normalize import load_graph
from autocast.passes.retype import load_original, with_interface_of
from autocast.recorder.activation import SWAPS_VARIABLE
from autocast.recorder.index import PROCESS_PREFIX, Index, model_digest
from autocast.recorder.swapping import DECIDE_TIES, NOTE_TIES, SCREEN, SWAP, Orders, TracedCall, read_trace
from autocast.report import Report
from autocast.runtime.providers import Backend, described, select
from autocast.targets.target import target_of
from autocast.verify.checks import load_check
from autocast.verify.emulation import emulate
from autocast.verify.reference import Reference
from autocast.verify.statistic import relative_error
from autocast.verify.verdict import Criteria, View, describe_finding
from autocast.verify.verifier import Verifier, choose_runner, initial_verdict

# Checking each model on its own

# Only these findings fail an application. The others are means over the feeds, which would be biased here, because
# the recorded calls were chosen for being the worst.
_GROSS_VIEWS = (View.FAULT, View.WORST_FEED, View.FILLS, View.FLIPS)


class _Pair(NamedTuple):
    """An original model with its conversion."""

    name: str
    original: Graph
    converted: Graph


def _model_failure(pair: _Pair, calls: Sequence[Source], options: Options) -> str | None:
    """Return why the converted model fails the application, or ``None``.

    The model must pass the load check. None of the recorded ``calls`` may have a fault or be off by ten times the
    tolerance. The verifier replays the original's decisions, so a near tie that changes a shape is no fault.
    """
    try:
        feeds = Feeds(pair.original, calls)
        feed = feeds[0] if calls else _zeros_for(pair.original)
        check = load_check(pair.converted, pair.original, feed, as_written=True)
        if check.failure is not None:
            return f"the converted {pair.name} fails in ONNX Runtime with the default options: {check.failure}"
        if check.why_skipped is not None:
            warn(f"The converted {pair.name} was not loaded as it is written: {check.why_skipped}.")
        return _gross_error(pair, feeds, options) if calls else None
    except (CalibrationDataError, ModelError) as error:
        warn(f"{pair.name} cannot be run outside the application, so only the lines judge it: {brief(error)}.")
        return None


def _zeros_for(graph: Graph) -> Feed:
    """Return a feed for the load check of a model that the application never ran."""
    feed: Feed = {}
    for spec in inputs_of(graph):
        if spec.required:
            shape = [size if isinstance(size, int) else 1 for size in spec.shape or ()]
            zeros = np.zeros(shape, spec.dtype)
            feed[spec.name] = [zeros] if spec.is_sequence else zeros
    return feed


def _gross_error(pair: _Pair, feeds: Feeds, options: Options) -> str | None:
    """Verify the converted model on the recorded feeds, and describe the first finding that fails the application."""
    reference = Reference(pair.original, feeds, Backend(), options.seed)
    verifier = Verifier.of(reference, range(len(feeds)), choose_runner(options), Criteria.of(options, pair.original))
    verdict = initial_verdict(verifier, pair.converted).adjusted.verdict
    if verdict.run_failure is not None:
        return f"the converted {pair.name} does not run: {verdict.run_failure}"
    for finding in verdict.findings:
        if finding.view in _GROSS_VIEWS and finding.severity > 1:
            return f"{pair.name} fails on equal inputs: {describe_finding(finding)}"
    return None


# Running the application, and comparing the traces of two runs


class _Divergence(NamedTuple):
    """The first call whose outputs differ between two runs."""

    digest: str
    call: int  # among those of that model, from 0
    what: str


@dataclass(frozen=True)
class _Run:
    """One finished run of the application. ``folder`` holds the trace of its calls, and ``lines`` is its stdout."""

    folder: Path
    exit_code: int
    lines: list[str]
    last_error_line: str  # the last line on stderr

    def calls(self) -> Iterator[tuple[int, TracedCall]]:
        """Yield each call that succeeded, with its number among the calls of its model."""
        numbers: Counter[str] = Counter()
        for call in read_trace(self.folder):
            if call.failure is None:
                yield numbers[call.digest], call
                numbers[call.digest] += 1

    @cached_property
    def call_counts(self) -> Counter[str]:
        """The number of calls that succeeded, by the model's digest."""
        return Counter(call.digest for _, call in self.calls())

    @cached_property
    def inputs(self) -> Counter[tuple[str, str, str]]:
        """How often each input of each model was given each value."""
        return Counter((call.digest, *each) for _, call in self.calls() for each in call.inputs.items())


def _run(command: Sequence[str], folder: Path, orders: Orders) -> _Run:
    """Run the command in the mode that the name of ``folder`` gives. The folder receives the orders and the trace."""
    folder.mkdir()
    path = folder / "orders.json"
    path.write_text(json.dumps(orders), encoding="utf-8")
    environment = os.environ | environment_for(path, SWAPS_VARIABLE)
    try:
        ended = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, errors="backslashreplace"
        )
    except OSError as error:
        raise cannot_run(command[0], error) from error
    lines = [line.rstrip() for line in ended.stdout.splitlines() if line.strip()]
    return _Run(folder, ended.returncode, lines, ended.stderr.strip().rpartition("\n")[2])


def _first_refused_call(original: _Run, converted: _Run) -> TracedCall | None:
    """Return the first call that ONNX Runtime refused in place of one that it ran on the original.

    The exit code does not show such a call if the application catches the error, or makes the call in a thread.
    """
    refused_before = Counter(call.digest for call in read_trace(original.folder) if call.failure is not None)
    lost_calls = original.call_counts - converted.call_counts
    for call in read_trace(converted.folder):
        if call.failure is not None and lost_calls[call.digest]:
            refused_before[call.digest] -= 1
            if refused_before[call.digest] < 0:
                return call
    return None


def _first_divergence(original: _Run, converted: _Run, tolerance: float) -> _Divergence | None:
    """Return the first call of the converted run whose sampled outputs differ from those of the original run.

    Threads and processes make their calls in no fixed order. So a call is compared with the original call that had the
    same inputs, and only if there is none, with the one that has its number.
    """
    by_number: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
    by_inputs = {}
    for _, call in original.calls():
        outputs = {name: (shape, np.array(sample, np.float32)) for name, (shape, sample) in call.outputs.items()}
        by_number[call.digest].append(outputs)
        by_inputs[call.digest, *call.inputs.values()] = outputs
    for number, call in converted.calls():
        if number >= len(by_number[call.digest]):
            return _Divergence(call.digest, number, "is one more than the original makes")
        expected = by_inputs.get((call.digest, *call.inputs.values()), by_number[call.digest][number])
        for name, (shape, sample) in expected.items():
            other_shape, other_sample = call.outputs.get(name, (shape, sample))
            if other_shape != shape:
                return _Divergence(call.digest, number, f"gives '{name}' the shape {other_shape}, not {shape}")
            if (error := relative_error(sample, np.array(other_sample))) > tolerance:
                return _Divergence(call.digest, number, f"is off by {error:.2g} in a sample of '{name}'")
    for digest in original.call_counts - converted.call_counts:
        return _Divergence(digest, converted.call_counts[digest], "is not made")
    return None


# The whole comparison

_MOST_LISTED = 100  # differences, and near ties, in the report
_SHORTEST_SECRET = 4  # characters. Hiding shorter arguments, such as "1", would garble the lines in the report


def compare_application(original: Path, converted: Path, command: Sequence[str], options: Options) -> Report:
    """Judge a converted model, or a folder of them, by running ``command`` with them in place of the originals."""
    with keeping_warnings(), tempfile.TemporaryDirectory(prefix="autocast-") as scratch_name:
        scratch = Path(scratch_name)
        pairs = _pairs(original, converted)
        tolerance = _tolerance(options, pairs)
        device = None if options.device is None else described(select([options.device]).providers[0])
        paths = {digest: _replacement(pair, scratch / f"{digest}.onnx", options) for digest, pair in pairs.items()}
        orders = Orders(paths, device, tolerance, str(scratch / PROCESS_PREFIX), passed_on=[])

        Index().write(scratch)
        screened = _run_on_originals(command, scratch / SCREEN, orders, pairs)
        recording = Recording.open(scratch)
        orders = orders._replace(passed_on=[[link.producer, link.output] for link in recording.index.links])
        baseline = _run_on_originals(command, scratch / NOTE_TIES, orders, pairs)
        for line, before, after in differences(screened.lines, baseline.lines, tolerance):
            raise UsageError(
                f"The application does not repeat itself: line {line} is {before!r:.80} and then {after!r:.80}. "
                "Seed it, and print times to stderr."
            )
        unused = [pair.name for digest, pair in pairs.items() if digest not in baseline.call_counts]
        if unused:
            warn(f"The application never ran {listing(unused)}, so that gets only the load check.")

        logger.info("Running the application on the converted models")
        swapped = _run(command, scratch / SWAP, orders)
        failures = _failures(command, pairs, recording, baseline, swapped, replace(options, tolerance=tolerance))
        failure = next(failures, None)
        found = differences(baseline.lines, swapped.lines, tolerance)
        if found and failure is None and (decided := _with_ties_decided(command, orders, baseline, swapped)):
            swapped = decided
            found = differences(baseline.lines, swapped.lines, tolerance)

        lines = max(len(baseline.lines), len(swapped.lines))
        differing_lines = min(len(found), lines)
        error = differing_lines / lines if failure is None else 1.0
        divergence = _first_divergence(baseline, swapped, tolerance)
        return Report(
            {
                "kind": "application",
                "original": str(original),
                "converted": str(converted),
                "command": [Path(command[0]).name],
                "method": "emulation" if options.device is None else str(options.device),
                "passed": failure is None and error <= tolerance,
                "error": error,
                "tolerance": tolerance,
                "failure": failure,
                "lines": lines,
                "differing_lines": differing_lines,
                "differences": [
                    {
                        "line": each.line,
                        "original": each.original and _without_arguments(each.original, command),
                        "converted": each.converted and _without_arguments(each.converted, command),
                    }
                    for each in found[:_MOST_LISTED]
                ],
                "first_parting": divergence
                and {"model": pairs[divergence.digest].name, "call": divergence.call, "what": divergence.what},
                "near_ties": list(_decided_ties(swapped, pairs))[:_MOST_LISTED],
                "calls": {pair.name: baseline.call_counts[digest] for digest, pair in pairs.items()},
                "warnings": warnings_so_far(),
            }
        )


def _pairs(original: Path, converted: Path) -> dict[str, _Pair]:
    """Return each original with its conversion, by the original's digest."""
    if original.is_dir() or converted.is_dir():
        contents = Contents.read(original) if original.is_dir() else None
        if contents is None or not converted.is_dir():
            raise UsageError(f"{original} and {converted} must be two models or two folders.")
        results = paired_parts(contents, converted)
        pairs = {original / name: _Pair(name, graph, results[name]) for name, graph in contents.models.items()}
    else:
        pairs = {original: _Pair(original.name, load_original(original), load_graph(converted))}
    by_digest: dict[str, _Pair] = {}
    for path, pair in pairs.items():
        check_pair(pair.original, pair.converted, f"the converted {pair.name}")
        by_digest.setdefault(model_digest(path), pair)
    return by_digest


def _tolerance(options: Options, pairs: Mapping[str, _Pair]) -> float:
    if isinstance(options.tolerance, Mapping):
        raise UsageError("An application prints lines, not outputs, so --tolerance cannot name one. Give one number.")
    formats = [main_format(pair.converted, pair.name) for pair in pairs.values()]
    return options.tolerance or max(each.default_tolerance for each in formats)


def _replacement(pair: _Pair, path: Path, options: Options) -> str:
    """Write the model that the application gets: the converted one, or its emulation with the same interface."""
    graph = pair.converted
    if options.device is None:
        graph = emulate(pair.converted, target_of(options).arithmetic, options.seed)
        graph = with_interface_of(graph, pair.converted)
    save.save(graph.proto, graph.weights, path, external_data=False)
    return str(path)


def _run_on_originals(command: Sequence[str], folder: Path, orders: Orders, pairs: Mapping[str, _Pair]) -> _Run:
    """Run the application on the originals. It must succeed, use one of the models and print something."""
    logger.info("Running the application on the original models")
    baseline = _run(command, folder, orders)
    if baseline.exit_code:
        ending = _describe_exit(baseline.exit_code, baseline.last_error_line)
        raise UsageError(f"The application fails on the original models: {ending}.")
    if not baseline.call_counts:
        raise UsageError(
            f"The application ran none of {listing(pair.name for pair in pairs.values())}. It must open those "
            "very bytes with ONNX Runtime's Python package, and Python must not be given -E, -I or -S."
        )
    if not baseline.lines:
        raise UsageError("The application prints nothing, so there is nothing to compare. Print its results.")
    return baseline


def _failures(
    command: Sequence[str],
    pairs: Mapping[str, _Pair],
    recording: Recording,
    baseline: _Run,
    swapped: _Run,
    options: Options,
) -> Iterator[str]:
    """Yield the reasons for which the application fails whatever it prints, the most basic one first."""
    for digest, pair in pairs.items():
        calls = recording.sources(digest, "the first run") if digest in recording.index.models else ()
        if failure := _model_failure(pair, list(calls), options):
            yield failure
    hint = _interface_hint(pairs)
    if refused := _first_refused_call(baseline, swapped):
        message = _without_arguments(brief(str(refused.failure)), command)
        yield f"ONNX Runtime refuses a call of the converted {pairs[refused.digest].name}: {message}{hint}"
    if swapped.exit_code:
        yield _describe_exit(swapped.exit_code, _without_arguments(swapped.last_error_line, command)) + hint


def _interface_hint(pairs: Mapping[str, _Pair]) -> str:
    """Return advice to append to a failure if the conversion changed the type of an input or an output, or else ""."""
    for pair in pairs.values():
        interface = [*pair.original.required_inputs, *pair.original.outputs]
        changed = [name for name in interface if pair.converted.types.get(name) != pair.original.types.get(name)]
        if changed:
            return (
                f". The converted {pair.name} has another type for {listing(changed)}: "
                "convert with --keep_io_types, or make the application use that type"
            )
    return ""


def _describe_exit(code: int, last_error_line: str) -> str:
    words = f", after '{last_error_line:.300}'" if last_error_line else ""
    return f"it exits with {code}{words}"


def _with_ties_decided(command: Sequence[str], orders: Orders, baseline: _Run, swapped: _Run) -> _Run | None:
    """Run again with near ties decided as the originals did. Return that run if the ties caused the divergence.

    They did if the models now get more of the inputs that the originals got. A near tie that is only printed, such as
    a classifier's label, changes no input and counts as a line that differs.
    """
    if swapped.inputs == baseline.inputs or not any(call.ties for _, call in baseline.calls()):
        return None
    logger.info("Running the application on the converted models, with near ties decided as the originals did")
    decided = _run(command, swapped.folder.with_name(DECIDE_TIES), orders)
    is_closer = (decided.inputs & baseline.inputs).total() > (swapped.inputs & baseline.inputs).total()
    return decided if is_closer and not decided.exit_code else None


def _decided_ties(swapped: _Run, pairs: Mapping[str, _Pair]) -> Iterator[dict[str, Any]]:
    for number, call in swapped.calls():
        for output, tie in call.ties:
            yield {"model": pairs[call.digest].name, "call": number, "output": output, "margin": tie.margin}


def _without_arguments(text: str, command: Sequence[str]) -> str:
    """Hide the parts of the command that the application repeats in ``text``, because they may hold a token."""
    parts = [part for word in command[1:] for part in re.split(r"""[\s=:@?&,;'"]""", word)]
    secrets = {*command, str(Path(command[0]).parent), *parts} - {Path(command[0]).name}
    for secret in sorted(secrets, key=lambda secret: (-len(secret), secret)):
        if len(secret) >= _SHORTEST_SECRET and secret in text:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
    return text
