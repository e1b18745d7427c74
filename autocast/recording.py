"""The flow of a recording: sets up the folder and the environment, and tidies up afterwards."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autocast.base.errors import UsageError, counted
from autocast.base.files import AnyPath, as_output_error
from autocast.base.log import logger, warn
from autocast.data.recordings import Recording, is_recording
from autocast.recorder import startup
from autocast.recorder.activation import FOLDER_VARIABLE, Activation
from autocast.recorder.index import Index


@contextmanager
def record(folder: AnyPath) -> Iterator[None]:
    """Save the feeds of every ONNX Runtime session that runs in this block, or in a Python process that it starts.

    Args:
        folder: Where the recording goes. One that is already there is added to.
    """
    with recording_into(folder) as path:
        previous = {name: os.environ.get(name) for name in environment_for(path)}
        os.environ.update(environment_for(path))
        activation = Activation(str(path))
        try:
            yield
        finally:
            activation.stop()
            for name, value in previous.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


def environment_for(folder: Path) -> dict[str, str]:
    """The variables that make a Python process record."""
    search_path = [str(Path(startup.__file__).parent), os.environ.get("PYTHONPATH")]
    return {FOLDER_VARIABLE: str(folder), "PYTHONPATH": os.pathsep.join(filter(None, search_path))}


@contextmanager
def recording_into(given: AnyPath) -> Iterator[Path]:
    """Yields the absolute path of a folder that is ready for processes to write to."""
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise UsageError(f"The path of a recording cannot be {given!r:.60}.")
    folder = Path(given).absolute()
    is_new = not folder.exists()
    with as_output_error(folder):
        if not is_recording(folder):
            if not is_new and (not folder.is_dir() or any(folder.iterdir())):
                raise UsageError(f"{given} already holds something that is no recording. Give a new folder.")
            folder.mkdir(parents=True, exist_ok=True)
            Index().write(folder)
    before = Recording.open(folder).index
    try:
        yield folder
    finally:
        recording = Recording.open(folder)
        with as_output_error(folder):
            recording.consolidate()
            if is_new and not recording.index.models:
                shutil.rmtree(folder)
        _tell(given, before, recording.index)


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
