"""The basic types of calibration data: a model's inputs, and the user's arrays for them, read a few rows at a time.

A data set may be larger than memory. So a reader returns a ``Column`` for each array, which knows its shape and type
at once but reads values only on request: from memory, from an offset in a file, or from a compressed zip member. The
columns of one file form a ``Source``. ``coerce`` converts what was read to the element type of the model's ``Input``,
and refuses values that the conversion would change.
"""

from __future__ import annotations

import math
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import ml_dtypes
import numpy as np

from autocast.arrays import FLOAT, LOW_TYPES, Feed
from autocast.files import Spool
from autocast.graph import protos
from autocast.graph.graph import Graph
from autocast.graph.protos import DeclaredShape, Dimension
from autocast.graph.weights import CHUNK_BYTES, Array, as_bytes, numpy_type

# Values of NumPy's dtype.kind.
_TEXT_KINDS = "OSU"  # objects, bytes and Unicode
_NUMBER_KINDS = "biuf"  # booleans, signed and unsigned integers, and floats


@dataclass(frozen=True)
class Input:
    """One input of the model. For a sequence input, ``dtype`` and ``shape`` describe each of its tensors."""

    name: str
    dtype: np.dtype[Any]
    shape: DeclaredShape | None  # None where the rank is unknown
    required: bool = True
    is_sequence: bool = False

    @property
    def dims(self) -> DeclaredShape:
        """The declared dimensions, of which there are none if the rank is unknown."""
        return self.shape or ()


def inputs_of(graph: Graph) -> list[Input]:
    return [_describe_input(graph, name) for name in graph.inputs]


def _describe_input(graph: Graph, name: str) -> Input:
    declared = graph.declared[name]
    is_optional = declared.HasField("optional_type")
    unwrapped = declared.optional_type.elem_type if is_optional else declared
    tensor = protos.innermost(declared)
    element_type = tensor.tensor_type.elem_type
    # The models that are run for measuring take FP32 in place of 16-bit inputs, and round it themselves.
    if element_type in LOW_TYPES or not element_type:
        element_type = FLOAT
    return Input(
        name,
        numpy_type(element_type),
        protos.declared_shape(tensor),
        required=not is_optional and name not in graph.defaults,
        is_sequence=unwrapped.HasField("sequence_type"),
    )


def show(shape: Sequence[Dimension] | None) -> str:
    """Format a shape for a message, as in ``[batch, 3, ?]``."""
    if shape is None:
        return "any shape"
    sizes = ["?" if size is None else str(size) for size in shape]
    return f"[{', '.join(sizes)}]"


class BadValuesError(ValueError):
    """An array holds values that the input cannot take. ``where`` marks them, if only some are at fault."""

    def __init__(self, complaint: str, where: Array | None = None) -> None:
        super().__init__(complaint)
        self.where = where


def coerce(values: Array, dtype: np.dtype[Any]) -> Array:
    """Return the values as ``dtype``, in native byte order and C order, or raise ``BadValuesError``."""
    is_bf16 = values.dtype.kind == "V" and values.dtype.names is None and values.itemsize == 2
    if is_bf16:  # NumPy saves BF16 as anonymous bytes
        values = values.view(ml_dtypes.bfloat16).astype(np.float32)
    takes_strings = dtype.kind == "O"
    if takes_strings and values.dtype.kind in _TEXT_KINDS:
        texts = [_to_text(item) for item in values.flat]
        return np.array(texts, object).reshape(values.shape)
    if values.dtype != dtype and (takes_strings or values.dtype.kind not in _NUMBER_KINDS):
        wanted = "strings" if takes_strings else dtype.name
        raise BadValuesError(f"has the type {values.dtype}, but the model takes {wanted}. Save it as {wanted}.")
    if values.dtype.kind == "f":
        is_nan = np.isnan(values)
        if is_nan.any():
            raise BadValuesError("contains NaN. Remove or fix that sample.", is_nan)
    return _cast(values, dtype)


def _to_text(item: object) -> str:
    return item.decode(errors="replace") if isinstance(item, bytes) else str(item)


def _cast(values: Array, dtype: np.dtype[Any]) -> Array:
    """Cast the values. A float type may round them but not overflow, and any other type must hold them exactly."""
    with np.errstate(over="ignore", invalid="ignore"):
        converted = np.require(values, dtype, ("C_CONTIGUOUS", "ALIGNED"))
        if values.dtype == dtype:
            return converted
        if dtype.kind == "f":
            lost = np.isinf(converted) & ~np.isinf(values)
        else:
            lost = converted != values
    if lost.any():
        raise BadValuesError(
            f"holds {values[lost].flat[0]}, which the model's type {dtype.name} cannot. Save it as {dtype.name}.",
            np.asarray(lost),
        )
    return converted


# Columns and sources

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
    """One array of the user's data, whose values are read on demand."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.shape = header.shape

    @abstractmethod
    def read(self, rows: slice | None = None, axis: int = 0) -> Array:
        """Return some rows along an axis, or the whole array."""

    def close(self) -> None:  # noqa: B027
        """Close any open files. The next read opens them again."""


@dataclass(frozen=True)
class Source:
    """Arrays that belong together: those of one file, or of one item of an iterable.

    A key of ``columns`` is an input's name or, for an unnamed array, a position among the model's required inputs.
    A list holds the tensors of a sequence input. An array that is no input of the model may be an empty list, since
    only its name is needed, for messages.
    """

    label: str  # names the source in messages
    columns: Mapping[str | int, Column | list[Column]]
    is_one_feed: bool = False  # the model has run on exactly these arrays, so they are not split
    samples: int = 1  # how many samples such a feed counts as; a generated token after a prompt counts as none


def _row_index(rows: slice | None, axis: int) -> tuple[Any, ...]:
    """Return the NumPy index for some rows along an axis, or for the whole array."""
    if rows is None:
        return (...,)
    earlier_axes = [slice(None)] * axis
    return (*earlier_axes, rows)


class InMemory(Column):
    def __init__(self, values: Array) -> None:
        super().__init__(Header(values.shape, values.dtype))
        self._values = values

    def read(self, rows: slice | None = None, axis: int = 0) -> Array:
        return np.asarray(self._values[_row_index(rows, axis)])


def _is_contiguous(header: Header, rows: slice | None, axis: int) -> bool:
    """Return whether the rows are one unbroken range of bytes."""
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
    """An array whose raw bytes lie at an offset in a file. Holding ``owner`` keeps a scratch file in existence."""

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
        # The file is mapped anew for each read, so that the touched pages do not accumulate in this process's memory.
        mapped = np.memmap(self._path, header.dtype, "r", self._offset, self.shape, header.order)
        return np.array(mapped[_row_index(rows, axis)])


def spooled(values: Array, spool: Spool) -> Column:
    """Return a copy of the array in scratch space, for data that can be read only once, such as a generator's."""
    if values.dtype.hasobject:
        return InMemory(values.copy())
    path, offset = spool.append([as_bytes(values)])
    return OnDisk(Header(values.shape, values.dtype), path, offset, spool)


def spooled_feed(feed: Feed, spool: Spool) -> dict[str | int, Column | list[Column]]:
    """Return the columns of a source that holds a copy of the feed in scratch space."""
    columns: dict[str | int, Column | list[Column]] = {}
    for name, value in feed.items():
        if isinstance(value, list):
            columns[name] = [spooled(tensor, spool) for tensor in value]
        else:
            columns[name] = spooled(value, spool)
    return columns


class SharedFile:
    """A zip archive that is opened once for all its columns, because opening it parses its whole list of members."""

    def __init__(self, opener: Callable[[], zipfile.ZipFile]) -> None:
        self._opener = opener
        self._archive: zipfile.ZipFile | None = None

    def open(self, member: str) -> IO[bytes]:
        self._archive = self._archive or self._opener()
        return self._archive.open(member)

    def close(self) -> None:
        if self._archive is not None:
            self._archive.close()
            self._archive = None


class Compressed(Column):
    """A compressed member of a zip archive.

    Rows along the first axis are decompressed as a stream. Rows along another axis are scattered over the member, so
    the first such read unpacks the whole member into scratch space.
    """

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
        stream = self._stream = self._stream or self._archive.open(self._member)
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
