"""A column is one input's array in one source. Its rows are read on demand, wherever it lies."""

from __future__ import annotations

import math
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import ml_dtypes
import numpy as np

from autocast.arrays import FLOAT, LOW_TYPES
from autocast.files import Spool
from autocast.graph import protos
from autocast.graph.graph import Graph
from autocast.graph.protos import DeclaredShape, Dimension
from autocast.graph.weights import CHUNK_BYTES, Array, as_bytes, numpy_type

# What a model takes, and turning a user's array into exactly that type.

# Values of NumPy's dtype.kind.
_TEXT_KINDS = "OSU"  # objects, bytes and Unicode
_NUMBER_KINDS = "biuf"  # booleans, signed and unsigned integers, and floats


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    shape: DeclaredShape | None  # None where the rank is unknown
    required: bool = True
    is_sequence: bool = False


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
    """A shape as messages write it, such as ``[batch, 3, ?]``."""
    if shape is None:
        return "any shape"
    return f"[{', '.join(map(_show_dimension, shape))}]"


def _show_dimension(dimension: Dimension) -> str:
    return "?" if dimension is None else str(dimension)


class Misfit(ValueError):
    """Values that the input's type cannot hold. ``where`` marks them, if only some are at fault."""

    def __init__(self, complaint: str, where: Array | None = None) -> None:
        super().__init__(complaint)
        self.where = where


def coerce(values: Array, dtype: np.dtype[Any]) -> Array:
    """The values in this type, in native byte order and C order. Raises ``Misfit`` if the type cannot hold them."""
    is_bf16 = values.dtype.kind == "V" and values.dtype.names is None and values.itemsize == 2
    if is_bf16:  # NumPy saves BF16 as anonymous bytes
        values = values.view(ml_dtypes.bfloat16).astype(np.float32)
    takes_strings = dtype.kind == "O"
    if takes_strings and values.dtype.kind in _TEXT_KINDS:
        texts = [_to_text(item) for item in values.flat]
        return np.array(texts, object).reshape(values.shape)
    if values.dtype != dtype and (takes_strings or values.dtype.kind not in _NUMBER_KINDS):
        wanted = "strings" if takes_strings else dtype.name
        raise Misfit(f"has the type {values.dtype}, but the model takes {wanted}. Save it as {wanted}.")
    if values.dtype.kind == "f":
        is_nan = np.isnan(values)
        if is_nan.any():
            raise Misfit("contains NaN. Remove or fix that sample.", is_nan)
    return _cast(values, dtype)


def _to_text(item: object) -> str:
    return item.decode(errors="replace") if isinstance(item, bytes) else str(item)


def _cast(values: Array, dtype: np.dtype[Any]) -> Array:
    """The values in this type. A float type may round them but not overflow; any other must hold them exactly."""
    with np.errstate(over="ignore", invalid="ignore"):
        converted = np.require(values, dtype, ("C_CONTIGUOUS", "ALIGNED"))
        if values.dtype == dtype:
            return converted
        if dtype.kind == "f":
            lost = np.isinf(converted) & ~np.isinf(values)
        else:
            lost = converted != values
    if lost.any():
        raise Misfit(
            f"holds {values[lost].flat[0]}, which the model's type {dtype.name} cannot. Save it as {dtype.name}.",
            np.asarray(lost),
        )
    return converted


# A column is one input's array in one source. Its rows are read on demand, wherever it lies.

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
