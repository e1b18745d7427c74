"""The part of ``compare ... -- COMMAND`` that runs inside the application.

It recognises the original models by their digests, and does one of these things with them, as its ``Orders`` say:

- ``SCREEN`` leaves them in place, runs each call on the converted model too, and records the calls. The recording
  keeps those on which the two models differ most, so that the verifier can judge them afterwards.
- ``NOTE_TIES`` leaves them in place, and notes the near ties in their outputs.
- ``SWAP`` loads the converted models in their place.
- ``DECIDE_TIES`` also loads the converted models, and decides the noted near ties as the originals did.

Every call also adds a line of JSON to a trace, which shows where two runs diverge.

Near ties matter because a generator feeds its best token back as an input. If its two best scores are almost equal,
any rounding may pick the other token, and all later text then differs although the model is sound. With the original's
choice restored at each such tie, the rest of the text can be compared.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from .hooks import Listener, copy_feed, float_arrays
from .index import DIGEST_ATTRIBUTE, Tensor, model_digest, session_digest
from .writer import Recorder

# Near ties

_MASK_LEVEL = -9000.0  # exporters mask a score with -10,000 or less
_TOP_SCORES = 8  # chosen: these identify a row in another run, whatever the order of the calls
_CONTENDERS = 3  # chosen: the converted model's two best entries are almost always among the original's three best
_MOST_ROWS = 4096  # chosen: the last rows of an output, which bounds the work on a feature map


class Tie(NamedTuple):
    """The highest scores of one row of an output, in descending order."""

    indices: list[int]
    scores: list[float]

    @property
    def margin(self) -> float:
        return self.scores[0] - self.scores[1]

    @property
    def size(self) -> float:
        return max(map(abs, self.scores))


def _near_ties(output: Any, tolerance: float) -> Iterator[tuple[Any, Tie]]:
    """Yield each row along the last axis whose two best scores could change places by moving within the tolerance."""
    if output.ndim == 0 or output.shape[-1] < 2 or not output.size:
        return
    rows = output.reshape(-1, output.shape[-1])[-_MOST_ROWS:]
    count = min(_TOP_SCORES, rows.shape[1])
    indices = np.argpartition(rows, -count)[:, -count:]
    scores = np.take_along_axis(rows, indices, 1).astype(float)
    order = np.lexsort((indices, -scores))  # among equal scores, argmax picks the first
    indices = np.take_along_axis(indices, order, 1)
    scores = np.take_along_axis(scores, order, 1)
    is_real = np.isfinite(scores) & (scores > _MASK_LEVEL)
    scores = np.where(is_real, scores, 0)
    is_close = scores[:, 0] - scores[:, 1] < 2 * tolerance * np.abs(scores).max(1)
    for number in np.flatnonzero(is_close & is_real[:, 0] & is_real[:, 1]):
        real = is_real[number]
        yield rows[number], Tie(indices[number, real].tolist(), scores[number, real].tolist())


class _OriginalTies:
    """The near ties that the original had in one output."""

    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._by_pair: dict[frozenset[int], list[Tie]] = defaultdict(list)

    def add(self, tie: Tie) -> None:
        for pair in itertools.combinations(tie.indices[:_CONTENDERS], 2):
            self._by_pair[frozenset(pair)].append(tie)

    def decide(self, output: Any) -> Iterator[Tie]:
        """Let the original's choice win each near tie in ``output``, in place, and yield the ties that change."""
        # The converted model's margin may be the original's plus the errors of both scores.
        for row, own in _near_ties(output, 2 * self._tolerance):
            candidates = self._by_pair.get(frozenset(own.indices[:2]), [])
            errors = [np.abs(row[tie.indices] - np.array(tie.scores)).max() / tie.size for tie in candidates]
            if not errors or min(errors) > self._tolerance:
                continue
            original = candidates[int(np.argmin(errors))]
            winner, own_winner = original.indices[0], int(row.argmax())
            if winner != own_winner:
                row[winner] = np.nextafter(row[own_winner], row.dtype.type(np.inf))
                yield original


# Swapping the models

# Each mode is also the name of the folder that holds the orders and the trace of its run.
SCREEN, NOTE_TIES, SWAP, DECIDE_TIES = "screen", "note-ties", "swap", "decide-ties"
_TRACE_PREFIX = "trace-"
_CONVERTED_ATTRIBUTE = "_autocast_converted"  # on an original's session: the session of its converted model
_SAMPLED_VALUES = 256
_GROSS_ERROR = 5  # times the tolerance: half of what fails a call, because the verifier measures somewhat differently


class Orders(NamedTuple):
    """What ``apps/application.py`` asks of one run of the application. It travels as a JSON file."""

    models: dict[str, str]  # the path of the replacement model, by the original's digest
    device: dict[str, Any] | None  # the provider for the replacements; without one, the application's own choice
    tolerance: float
    recording: str  # the common prefix of the paths of the folders that ``SCREEN`` records into
    passed_on: list[list[str]]  # the digest and the name of each output that becomes an input, and so holds no scores


class TracedCall(NamedTuple):
    """One line of a trace."""

    digest: str
    inputs: dict[str, str]  # a hash of each input
    outputs: dict[str, Any]  # the shape and a sample of each float output
    ties: list[tuple[str, Tie]]  # the output's name and the tie, for each one that was noted or decided
    failure: str | None = None  # ONNX Runtime's message, if it refused the call


def read_trace(folder: Path) -> Iterator[TracedCall]:
    """Yield the calls of a run, one process after another."""
    for trace in sorted(folder.glob(f"{_TRACE_PREFIX}*")):
        with trace.open(encoding="utf-8") as file:
            for line in file:
                if line.endswith("\n"):  # a process that was killed may have left half a line
                    call = TracedCall(*json.loads(line))
                    yield call._replace(ties=[(name, Tie(*tie)) for name, tie in call.ties])


class Swaps(Listener):
    """Follows the ``Orders`` in the file at ``path``."""

    def __init__(self, module: ModuleType, path: str) -> None:
        self._folder = Path(path).parent
        self._mode = self._folder.name
        self._orders = Orders(*json.loads(Path(path).read_bytes()))
        self._traces: dict[tuple[int, int], Path] = {}  # by process and thread, so that no two write to one file
        self._recorder = Recorder(self._orders.recording)
        self._ties: dict[tuple[str, str], _OriginalTies] = defaultdict(lambda: _OriginalTies(self._orders.tolerance))
        if self._mode == DECIDE_TIES:
            for call in read_trace(self._folder.with_name(NOTE_TIES)):
                for name, tie in call.ties:
                    self._ties[call.digest, name].add(tie)
        self._session_class = module.InferenceSession
        self._create = module.InferenceSession.__init__
        module.InferenceSession.__init__ = self._wrap_session_init()

    def add(self, session: Any, feed: dict[str, Any], outputs: dict[str, Any]) -> None:
        digest = session_digest(session)
        if digest not in self._orders.models:
            return
        if self._mode == SCREEN:
            self._recorder.add(session, feed, outputs, self._errors(session, feed, outputs))
        floats = float_arrays(outputs)
        ties = [(name, tie) for name, array in floats.items() for tie in self._ties_in(digest, name, array)]
        inputs = {name: _hash(value) for name, value in feed.items()}
        samples = {name: [array.shape, _sample(array)] for name, array in floats.items()}
        self._trace(TracedCall(digest, inputs, samples, ties))

    def add_failure(self, session: Any, error: Exception) -> None:
        if session_digest(session) in self._orders.models:
            self._trace(TracedCall(session_digest(session), {}, {}, [], str(error)))

    def _trace(self, call: TracedCall) -> None:
        writer = (os.getpid(), threading.get_ident())
        name = f"{_TRACE_PREFIX}{time.time_ns()}-{writer[0]}-{writer[1]}"
        with self._traces.setdefault(writer, self._folder / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(call) + "\n")

    def _ties_in(self, digest: str, name: str, output: Any) -> list[Tie]:
        """Return the near ties that this run notes, or decides in place, in one output."""
        if self._mode == NOTE_TIES and [digest, name] not in self._orders.passed_on:
            return [tie for _, tie in _near_ties(output, self._orders.tolerance)]
        if (digest, name) in self._ties:
            return list(self._ties[digest, name].decide(output))
        return []

    def _errors(self, session: Any, feed: dict[str, Any], outputs: dict[str, Any]) -> dict[str, float]:
        """Run the feed on the converted model, and measure each output that differs grossly from the original's."""
        expected = outputs or _outputs_of(session, feed)
        try:
            converted = vars(session)[_CONVERTED_ATTRIBUTE]
            with np.errstate(over="ignore"):
                actual = _outputs_of(converted, copy_feed(converted, feed))
        except Exception:  # the verifier will run this call again, and say what is wrong
            return {"failure": 1.0}
        errors = {}
        for name, value in expected.items():
            for kind, error in _gross_errors(_numbers(value), _numbers(actual[name]), self._orders.tolerance).items():
                errors[f"{kind} of {name}"] = error
        return errors

    def _wrap_session_init(self) -> Any:
        """Return a replacement for ``InferenceSession.__init__`` that loads the models as the mode requires."""

        @functools.wraps(self._create)
        def create(session: Any, path_or_bytes: Any, sess_options: Any = None, *positional: Any, **named: Any) -> None:
            digest = ""
            with suppress(OSError, TypeError, ValueError):  # ONNX Runtime says what is wrong with the model
                digest = model_digest(path_or_bytes, sess_options)
            replacement = self._orders.models.get(digest)
            if replacement is not None and self._mode in (SWAP, DECIDE_TIES):
                self._create_replacement(session, replacement, sess_options, *positional, **named)
            else:
                self._create(session, path_or_bytes, sess_options, *positional, **named)
            vars(session)[DIGEST_ATTRIBUTE] = digest
            if replacement is not None and self._mode == SCREEN:
                converted = vars(session)[_CONVERTED_ATTRIBUTE] = self._session_class.__new__(self._session_class)
                with suppress(Exception):  # then each of its calls counts as failed
                    self._create_replacement(converted, replacement, sess_options, *positional, **named)

        return create

    def _create_replacement(self, session: Any, path: str, options: Any, *positional: Any, **named: Any) -> None:
        if self._orders.device is not None:
            self._create_on_the_device(session, path, self._orders.device)
            return
        # ONNX Runtime must not save the replacement as the application's optimised model, to be reused later.
        cache_path = getattr(options, "optimized_model_filepath", "")
        if cache_path:
            options.optimized_model_filepath = ""
        try:
            self._create(session, path, options, *positional, **named)
        finally:
            if cache_path:
                options.optimized_model_filepath = cache_path

    def _create_on_the_device(self, session: Any, path: str, device: dict[str, Any]) -> None:
        """Load the model on the provider of ``--verify_on``, which ``runtime.providers.described`` has described."""
        onnxruntime = sys.modules["onnxruntime"]  # the application's own

        settings, name = onnxruntime.SessionOptions(), device["name"]
        if device["library"] is None:
            self._create(session, path, settings, [(name, device["options"])])
        else:
            if not any(each.ep_name == name for each in onnxruntime.get_ep_devices()):
                onnxruntime.register_execution_provider_library("autocast", device["library"])
            devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == name]
            settings.add_provider_for_devices([devices[device["number"]]], {})
            self._create(session, path, settings)
        if name not in session.get_providers():
            raise RuntimeError(f"the application's ONNX Runtime does not load {name}, which --verify_on asks for")


def _outputs_of(session: Any, feed: dict[str, Any]) -> dict[str, Any]:
    """Run a session beneath its Python methods, so that the call is not taken for one of the application's."""
    names = [value.name for value in session.get_outputs()]
    return dict(zip(names, session._sess.run(names, feed, None)))


def _numbers(value: Any) -> Any:
    """Return the numbers in a tensor, a sequence of tensors or a sequence of maps, as one flat array."""
    if isinstance(value, dict):
        value = np.array(list(value.values()))
    if isinstance(value, list):
        return np.concatenate([np.zeros(0), *map(_numbers, value)])
    value = np.ravel(value)
    return value.astype(float) if value.dtype.kind in "fiub" else np.zeros(0)


def _gross_errors(expected: Any, actual: Any, tolerance: float) -> dict[str, float]:
    """Measure, over all elements of an output, each way in which it may fail a call."""
    if expected.size != actual.size:
        return {"change in size": abs(actual.size - expected.size) / max(actual.size, expected.size)}
    is_finite = np.isfinite(expected)
    overflows = np.count_nonzero((is_finite & ~np.isfinite(actual)) | (np.isinf(expected) & np.isnan(actual)))
    if overflows:
        return {"values not finite": float(overflows)}
    is_real = is_finite & ((expected > _MASK_LEVEL) | (actual > _MASK_LEVEL))
    errors = {}
    for part, counts in (("", is_finite), (" without masks", is_real)):
        error = float(np.linalg.norm(actual[counts] - expected[counts]))
        size = max(float(np.linalg.norm(expected[counts])), float(np.finfo(np.float32).tiny))
        if error > _GROSS_ERROR * tolerance * size:
            # Outputs that are almost zero have the largest relative errors, and the verifier may excuse those.
            errors.update({f"relative error{part}": error / size, f"absolute error{part}": error})
    return errors


def _hash(value: Any) -> str:
    arrays = value if isinstance(value, list) else [value]
    return " ".join(Tensor(array.nbytes, array).digest for array in arrays)


def _sample(array: Any) -> Any:
    step = max(array.size // _SAMPLED_VALUES, 1) | 1  # an odd step does not fall on one column of an even width
    return np.asarray(array.flat[::step], float).tolist()
