"""A column is one input's array in one source. Its rows are read on demand, wherever it lies."""

from __future__ import annotations

import math
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from autocast.base.files import Spool
from autocast.ir.weights import CHUNK_BYTES, Array, as_bytes

# What a damaged file or archive can raise while it is read.
READ_ERRORS = (OSError, EOFError, ValueError, RuntimeError, OverflowError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Header:
    """What is known about an array without reading it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool = False

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def order(self) -> Literal["C", "F"]:
        """The memory order, as NumPy spells it."""
        return "F" if self.fortran else "C"


class Column(ABC):
    def __init__(self, header: Header) -> None:
        self.header = header
        self.shape = header.shape

    @abstractmethod
    def read(self, rows: slice | None = None, axis: int = 0) -> Array:
        """Some rows along an axis, or the whole array."""

    def close(self) -> None:  # noqa: B027
        """Close any open files. The next read opens them again."""


@dataclass(frozen=True)
class Source:
    """Arrays that belong together: one file, or one item of an iterable.

    Integer keys are positions among the model's inputs. A list is a sequence input's tensors.
    """

    label: str
    columns: Mapping[str | int, Column | list[Column]]
    is_one_feed: bool = False  # the model ran on it as it is, so it is not split
    samples: int = 1  # of such a feed. The later steps of a prompt add none


def select(rows: slice | None, axis: int) -> tuple[Any, ...]:
    """The NumPy index for some rows along an axis, or for the whole array."""
    if rows is None:
        return (...,)
    earlier_axes = [slice(None)] * axis
    return (*earlier_axes, rows)


class InMemory(Column):
    def __init__(self, values: Array) -> None:
        super().__init__(Header(values.shape, values.dtype))
        self._values = values

    def read(self, rows: slice | None = None, axis: int = 0) -> Array:
        return np.asarray(self._values[select(rows, axis)])


def _is_contiguous(header: Header, rows: slice | None, axis: int) -> bool:
    """Whether the rows are one unbroken range of bytes."""
    return rows is None or not header.bytes or (axis == 0 and not header.fortran)


def _read_contiguous(stream: IO[bytes], offset: int, header: Header, rows: slice | None, axis: int) -> Array:
    shape = header.shape
    if rows is not None:
        shape = (*shape[:axis], rows.stop - rows.start, *shape[axis + 1 :])
        row_bytes = header.bytes // header.shape[axis]
        offset += row_bytes * rows.start
    stream.seek(offset)
    raw = stream.read(math.prod(shape) * header.dtype.itemsize)
    return np.frombuffer(raw, header.dtype).reshape(shape, order=header.order)


class OnDisk(Column):
    """Plain bytes at an offset in a file. ``owner`` keeps a scratch file alive."""

    def __init__(self, header: Header, path: Path, offset: int, owner: Spool | None = None) -> None:
        super().__init__(header)
        self._path = path
        self._offset = offset
        self._owner = owner

    def read(self, rows: slice | None = None, axis: int = 0) -> Array:
        header = self.header
        if _is_contiguous(header, rows, axis):
            with self._path.open("rb") as file:
                return _read_contiguous(file, self._offset, header, rows, axis)
        # A mapping that lives for one read only, so that the pages that it touches do not add up.
        mapped = np.memmap(self._path, header.dtype, "r", self._offset, self.shape, header.order)
        return np.array(mapped[select(rows, axis)])


def spooled(values: Array, spool: Spool) -> Column:
    """A copy in scratch space, for data that can be read only once."""
    if values.dtype.hasobject:
        return InMemory(values.copy())
    path, offset = spool.append([as_bytes(values)])
    return OnDisk(Header(values.shape, values.dtype), path, offset, spool)


class SharedFile:
    """A file that is opened once for all its columns. Opening reads its list of arrays, which may be long."""

    def __init__(self, opener: Callable[[], AbstractContextManager[Any]]) -> None:
        self._opener = opener
        self._stack = ExitStack()
        self._handle: Any = None

    def get(self) -> Any:
        if self._handle is None:
            self._handle = self._stack.enter_context(self._opener())
        return self._handle

    def close(self) -> None:
        self._stack.close()
        self._handle = None


class Compressed(Column):
    """A compressed member of a zip archive. It streams by rows, or is unpacked where it cannot."""

    def __init__(self, header: Header, archive: SharedFile, member: str, offset: int, spool: Spool) -> None:
        super().__init__(header)
        self._archive = archive
        self._member = member
        self._offset = offset  # of the values, within the member
        self._spool = spool
        self._stream: IO[bytes] | None = None
        self._unpacked: Column | None = None

    def read(self, rows: slice | None = None, axis: int = 0) -> Array:
        if self._unpacked is not None:
            return self._unpacked.read(rows, axis)
        if self._stream is None:
            self._stream = self._archive.get().open(self._member)
        stream = self._stream
        assert stream is not None
        if _is_contiguous(self.header, rows, axis):
            return _read_contiguous(stream, self._offset, self.header, rows, axis)
        stream.seek(self._offset)
        path, offset = self._spool.append(iter(lambda: stream.read(CHUNK_BYTES), b""))
        self._unpacked = OnDisk(self.header, path, offset, self._spool)
        return self._unpacked.read(rows, axis)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None
        self._archive.close()
