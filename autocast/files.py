"""Writes files so that nothing is lost or exposed, and provides scratch space that is removed after use.

A run may be killed or fill the disk at any moment, and another run may write the same output. So an output is checked
before any slow work, written under a lock as a hidden *draft* in its own folder, and renamed once it is complete. It
inherits the permissions of the file that it replaces.

``Spool`` is the scratch space, for data that is too large for memory, such as rounded weights and reference outputs.
"""

from __future__ import annotations

import atexit
import gc
import os
import re
import secrets
import shutil
import stat
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from autocast.errors import OutputError, UsageError, brief

AnyPath = str | os.PathLike[str]
Bytes = bytes | memoryview

_MAX_NAME_IN_DRAFT = 120  # characters of an output's name that the names of its drafts repeat

_SPOOL_ALIGNMENT = 64  # bytes; a mapped array is then aligned for any element type and for vector instructions

_PRIVATE_MODE = 0o600
_USUAL_MODE = 0o666  # less the umask, as for any new file

_scratch_files: dict[Path, int] = {}  # those not yet removed, each with the id of the process that made it


def same_file(first: Path, second: Path) -> bool:
    """Return whether two paths are one file, through links or letter case, or will be once it is written."""
    try:
        return first.samefile(second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any slow work, an output that cannot be written or would replace an input. Make its folder."""
    for source in inputs:
        if same_file(path, source):
            raise UsageError(f"{path}: writing this would overwrite the input {source}. Choose another name.")
    with as_output_error(path):
        if path.is_dir():
            raise OutputError(f"{path}: this is a folder. Give the name of a file.")
        if path.exists() and not path.is_file():
            raise OutputError(f"{path}: this is not a regular file. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        probe = _draft_path(path)
        probe.touch(_PRIVATE_MODE, exist_ok=False)  # this proves that the folder is writable
        _remove(probe)


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Refuse outputs that cannot be written, or that would replace an input or each other."""
    for number, path in enumerate(outputs):
        check_writable(path, inputs)
        if any(same_file(path, other) for other in outputs[:number]):
            raise UsageError(f"{path}: two outputs would be written to this file. Give each a name of its own.")


def default_output(source: AnyPath, tag: str, suffix: str = ".onnx") -> Path:
    """Return ``NAME.tag.onnx`` beside the model ``NAME.onnx`` or ``NAME``, or ``NAME.tag`` beside a folder."""
    if os.path.isdir(source) and suffix == ".onnx":
        has_name = Path(source).name not in ("", os.pardir)
        return Path(f"{Path(source) if has_name else os.path.abspath(source)}.{tag}")
    folder, name = os.path.split(source)
    stem = re.sub(r"(?i)[.]onnx$", "", name)
    return Path(folder, f"{stem}.{tag}{suffix}")


@contextmanager
def as_output_error(path: Path) -> Iterator[None]:
    """Turn an ``OSError`` into an ``OutputError`` that names ``path``."""
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        raise OutputError(f"{path}: cannot write: {brief(error)}. Free some space or choose another place.") from error


def is_utf8(path: AnyPath) -> bool:
    """Return whether a path is valid UTF-8, as a protobuf string must be. Python holds other bytes as surrogates."""
    return not re.search("[\ud800-\udfff]", os.fspath(path))


def copy_permissions(older: Path, newer: Path) -> None:
    """Give ``newer`` the group and the mode of ``older``, so that nobody gains access by the replacement."""
    status = older.stat()
    mode = stat.S_IMODE(status.st_mode)
    if sys.platform != "win32" and newer.stat().st_gid != status.st_gid:
        try:
            os.chown(newer, -1, status.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG  # those rights were meant for another group
    newer.chmod(mode)


def _hidden_prefix(output: Path) -> str:
    return f".{output.name[:_MAX_NAME_IN_DRAFT]}."


def _draft_path(output: Path) -> Path:
    return output.with_name(f"{_hidden_prefix(output)}{secrets.token_hex(6)}.partial")


@contextmanager
def locked(output: Path) -> Iterator[None]:
    """Hold an output's lock, waiting for any other writer. The system releases the lock if its holder is killed."""
    from filelock import FileLock  # it takes a while to import

    lock = FileLock(output.with_name(f"{_hidden_prefix(output)}lock"))
    with as_output_error(output):
        lock.acquire()
    try:
        yield
    finally:
        _remove(Path(lock.lock_file))
        lock.release()


class Drafts:
    """Temporary files beside an output. Those that were not published are removed when the ``with`` block ends.

    The block holds the output's lock, so any other draft of that output was left by a run that was killed.
    """

    def __init__(self, output: Path) -> None:
        self._output = output
        self._paths: list[Path] = []
        self._lock = locked(output)

    def __enter__(self) -> Drafts:
        self._lock.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        for path in self._paths:
            _remove(path)
        self._lock.__exit__(None, None, None)

    def write(self, chunks: Iterable[Bytes]) -> Path:
        """Write a new draft, flush it to the disk, and return its path.

        If the output exists, it may be private, so only the owner can read the draft until it is published.
        """
        path = _draft_path(self._output)
        self._paths.append(path)
        mode = _PRIVATE_MODE if self._output.is_file() else _USUAL_MODE
        with as_output_error(self._output), open(path, "xb", opener=partial(os.open, mode=mode)) as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        return path

    def publish(self, draft: Path, target: Path) -> None:
        """Rename a draft to ``target``, with the permissions of the file that it replaces, or else of the output."""
        older = target if target.is_file() else self._output
        with as_output_error(target):
            if older.is_file():
                copy_permissions(older, draft)
            os.replace(draft, target)

    def keep(self, draft: Path) -> None:
        """Exempt a draft from removal, because a published file may come to point at it."""
        self._paths.remove(draft)

    def sweep(self) -> None:
        """Mark for removal every draft of this output and of its data file, those of a killed run too."""
        pattern = re.compile(re.escape(_hidden_prefix(self._output)) + r"(data\.)?[0-9a-f]{12}\.partial")
        with suppress(OSError):
            self._paths = [path for path in self._output.parent.iterdir() if pattern.fullmatch(path.name)]


def write_whole(path: Path, chunks: Iterable[Bytes]) -> None:
    """Replace ``path`` atomically."""
    with Drafts(path) as drafts:
        draft = drafts.write(chunks)
        drafts.publish(draft, path)
        drafts.sweep()


class FilePosition(NamedTuple):
    path: Path
    offset: int


def require_room(folder: Path, size: float, purpose: str, fix: str) -> None:
    """Raise if the disk of ``folder`` has less than ``size`` bytes free for ``purpose``."""
    free = shutil.disk_usage(folder).free
    if free < size:
        raise OutputError(
            f"{folder}: {purpose} needs {size / 1e9:.3g} GB, but only {free / 1e9:.3g} GB are free. {fix}"
        )


class Spool:
    """Append-only space in the temporary folder, removed with this object.

    Threads that append at once get a file each, because writes to one file wait for each other.
    """

    def __init__(self) -> None:
        self._idle_files: list[Path] = []

    def append(self, chunks: Iterable[Bytes]) -> FilePosition:
        """Write the bytes at the next aligned offset, and return where they begin."""
        folder = Path(tempfile.gettempdir())
        try:
            path = self._take_a_file(folder)
            with path.open("ab") as file:
                padding = -file.tell() % _SPOOL_ALIGNMENT
                file.write(bytes(padding))
                offset = file.tell()
                file.writelines(chunks)
        except OSError as error:
            message = f"{folder}: cannot write scratch data: {brief(error)}. Point TMPDIR at a larger disk."
            raise OutputError(message) from error
        self._idle_files.append(path)
        return FilePosition(path, offset)

    def _take_a_file(self, folder: Path) -> Path:
        with suppress(IndexError):
            return self._idle_files.pop()
        handle, name = tempfile.mkstemp(prefix="autocast-", dir=folder)
        os.close(handle)
        path = Path(name).resolve()
        _scratch_files[path] = os.getpid()
        weakref.finalize(self, _remove_scratch_file, path)
        return path


def _remove_scratch_file(path: Path) -> None:
    if _scratch_files.get(path) == os.getpid():  # a forked child must leave its parent's alone
        _remove(path)
        if not path.exists():
            _scratch_files.pop(path, None)


@atexit.register
def _remove_mapped_scratch_files() -> None:
    """Try again to remove scratch files on Windows, which refuses while an uncollected array still maps the file."""
    if os.name == "nt" and _scratch_files:
        gc.unfreeze()
        gc.collect()
        for path in list(_scratch_files):
            _remove_scratch_file(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
