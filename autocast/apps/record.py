"""The flow of a recording: sets up the folder and the environment, and tidies up afterwards."""

from __future__ import annotations

import os
import secrets
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from autocast.data.recordings import Recording, is_recording
from autocast.errors import EXIT_SIGNALLED, UsageError, cannot_run, counted
from autocast.files import AnyPath, as_output_error, locked
from autocast.log import logger, warn
from autocast.recorder import activation
from autocast.recorder.activation import PREFIX_VARIABLE, start_recording
from autocast.recorder.index import ARRAYS, INDEX, PROCESS_PREFIX, Index

# The flow of a recording: sets up the folder and the environment, and tidies up afterwards.


@contextmanager
def record(folder: AnyPath) -> Iterator[None]:
    """Save the feeds of every ONNX Runtime session that runs in this block, or in a Python process that it starts.

    Args:
        folder: Where the recording goes. One that is already there is added to.
    """
    with recording_into(folder) as prefix:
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
    """The variables that hook a Python process, by default to record."""
    search_path = [str(Path(activation.__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    return {variable: str(path), "PYTHONPATH": os.pathsep.join(filter(None, search_path))}


@contextmanager
def recording_into(given: AnyPath) -> Iterator[Path]:
    """Yields how the path of each process's own folder must begin. Other runs may record beside this one."""
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise UsageError(f"The path of a recording cannot be {given!r:.60}.")
    folder = Path(given).absolute()
    prefix = f"{PROCESS_PREFIX}{secrets.token_hex(4)}-"
    is_new = not folder.exists()
    with as_output_error(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / INDEX):
            _begin(folder)
            before = Recording.open(folder, prefix).index
        (folder / prefix).mkdir()  # which shows other runs that the recording is in use
    try:
        yield folder / prefix
    finally:
        with as_output_error(folder), locked(folder / INDEX):
            after = _consolidate(folder, prefix)
        if is_new and not any(folder.glob(f"{PROCESS_PREFIX}*")) and not after.models:
            _remove_empty(folder)
    _tell(given, before, after)


def _begin(folder: Path) -> None:
    if is_recording(folder):
        return
    if any(not path.name.startswith(".") for path in folder.iterdir()):
        raise UsageError(f"{folder} already holds something that is no recording. Give a new folder.")
    Index().write(folder)


def _consolidate(folder: Path, prefix: str) -> Index:
    """Merge what this run's processes wrote into the recording, which can be read at every step."""
    recording = Recording.open(folder, prefix)
    (folder / ARRAYS).mkdir(exist_ok=True)
    for digest in {tensor.digest for tensor in recording.index.tensors()}:
        file = recording.files[digest]
        os.replace(file, folder / ARRAYS / file.name)
    recording.index.write(folder)
    for home in folder.glob(f"{prefix}*"):
        shutil.rmtree(home, ignore_errors=True)
    return recording.index


def _remove_empty(folder: Path) -> None:
    """What the application wrote there stays."""
    with suppress(OSError):
        (folder / INDEX).unlink()
        (folder / ARRAYS).rmdir()
        folder.rmdir()


def _tell(folder: AnyPath, before: Index, after: Index) -> None:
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


# Runs the user's application as a shell would: with our streams, our signals, and its own exit code.

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def record_application(output_path: str, application: list[str]) -> int:
    with recording_into(output_path) as prefix:
        return run_application(application, os.environ | environment_for(prefix))


def run_application(command: Sequence[str], environment: Mapping[str, str]) -> int:
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise cannot_run(command[0], error) from error

    def pass_on(number: int, _: object) -> None:
        # A terminal sends Ctrl-C to the application by itself.
        if number != signal.SIGINT or not any(map(os.isatty, range(3))):
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    handlers = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        code = child.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return code if code >= 0 else EXIT_SIGNALLED - code
