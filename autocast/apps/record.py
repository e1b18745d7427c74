"""Implements ``autocast record``, which saves the feeds that an application gives to its ONNX Runtime sessions.

The application needs no change. ``PYTHONPATH`` makes each of its Python processes load the ``recorder`` package at
start-up, and an environment variable tells that package where to write. Every process writes subfolders of its own.
When the application ends, this module merges them into the recording, which may already hold earlier runs.
"""

from __future__ import annotations

import os
import secrets
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autocast.data.recordings import Recording, is_recording
from autocast.errors import EXIT_SIGNALLED, UsageError, cannot_run, counted
from autocast.files import AnyPath, as_output_error, locked
from autocast.log import logger, warn
from autocast.recorder import activation
from autocast.recorder.activation import PREFIX_VARIABLE, start_recording
from autocast.recorder.index import ARRAYS, INDEX, PROCESS_PREFIX, Index

_FORWARDED_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


@contextmanager
def record(folder: AnyPath) -> Iterator[None]:
    """Save the feeds of every ONNX Runtime session that runs in this block, or in a Python process that it starts.

    Args:
        folder: Where the recording goes. One that is already there is added to.
    """
    with _recording_into(folder) as prefix:
        previous = {name: os.environ.get(name) for name in environment_for(prefix)}
        os.environ.update(environment_for(prefix))
        activation = start_recording(str(prefix))
        try:
            yield
        finally:
            activation.stop()
            for name, value in previous.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


def environment_for(path: Path, variable: str = PREFIX_VARIABLE) -> dict[str, str]:
    """Return the variables that make a Python process load the recorder, and set ``variable`` to ``path``."""
    search_path = [str(Path(activation.__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    return {variable: str(path), "PYTHONPATH": os.pathsep.join(filter(None, search_path))}


@contextmanager
def _recording_into(given: AnyPath) -> Iterator[Path]:
    """Prepare the recording's folder, yield the prefix of this run's subfolders, and merge those at the end.

    Other runs may record into the same folder at the same time, so the index is changed only under its lock.
    """
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise UsageError(f"The path of a recording cannot be {given!r:.60}.")
    folder = Path(given).absolute()
    prefix = f"{PROCESS_PREFIX}{secrets.token_hex(4)}-"
    is_new = not folder.exists()
    with as_output_error(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / INDEX):
            if not is_recording(folder):
                if any(not path.name.startswith(".") for path in folder.iterdir()):
                    raise UsageError(f"{folder} already holds something that is no recording. Give a new folder.")
                Index().write(folder)
            before = Recording.open(folder, prefix).index
        (folder / prefix).mkdir()  # this shows other runs that the recording is in use
    try:
        yield folder / prefix
    finally:
        with as_output_error(folder), locked(folder / INDEX):
            after = _merge_subfolders(folder, prefix)
        if is_new and not any(folder.glob(f"{PROCESS_PREFIX}*")) and not after.models:
            with suppress(OSError):  # the folder stays if the application wrote its own files there
                (folder / INDEX).unlink()
                (folder / ARRAYS).rmdir()
                folder.rmdir()
    _log_summary(given, before, after)


def _merge_subfolders(folder: Path, prefix: str) -> Index:
    """Merge this run's subfolders into the recording, in an order that leaves it readable after a kill."""
    recording = Recording.open(folder, prefix)
    (folder / ARRAYS).mkdir(exist_ok=True)
    for digest in {tensor.digest for tensor in recording.index.tensors()}:
        file = recording.files[digest]
        os.replace(file, folder / ARRAYS / file.name)
    recording.index.write(folder)
    for subfolder in folder.glob(f"{prefix}*"):
        shutil.rmtree(subfolder, ignore_errors=True)
    return recording.index


def _log_summary(folder: AnyPath, before: Index, after: Index) -> None:
    earlier_calls = {digest: model.total_calls for digest, model in before.models.items()}
    ran = [model for digest, model in after.models.items() if model.total_calls > earlier_calls.get(digest, 0)]
    for model in ran:
        name = model.name or "a model from memory"
        logger.info("%s holds %d of %s of %s.", folder, len(model.calls), counted(model.total_calls, "call"), name)
    if not ran:
        warn(
            "No ONNX Runtime session ran, so nothing was recorded. The application must use ONNX Runtime's Python "
            "package, and Python must not be given -E, -I or -S."
        )


def record_application(output_path: str, application: list[str]) -> int:
    """Record a command, and run it as a shell would: it gets our streams and signals, and we return its exit code."""
    with _recording_into(output_path) as prefix:
        try:
            child = subprocess.Popen(application, env=os.environ | environment_for(prefix), close_fds=False)
        except OSError as error:
            raise cannot_run(application[0], error) from error

        def forward(number: int, _: object) -> None:
            # A terminal sends Ctrl-C to the application by itself.
            if number != signal.SIGINT or not any(map(os.isatty, range(3))):
                child.send_signal(number)

        numbers = [getattr(signal, name) for name in _FORWARDED_SIGNALS if hasattr(signal, name)]
        handlers = {number: signal.signal(number, forward) for number in numbers}
        try:
            code = child.wait()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    return code if code >= 0 else EXIT_SIGNALLED - code
