"""Lazy weights: tensors that stay on disk, so that memory use does not grow with the model.

A conversion derives many models from one source, and changes their weights by rescaling, clamping and rounding. In
their protos, a large tensor is only external data at a location such as ``#12``, which ONNX's checker and shape
inference leave alone. The number selects a lazy tensor in ``Weights``: the range of a file that holds the source bytes,
and the elementwise steps to apply to them, such as ``(Scale(-3), Retype(FLOAT16))``.

Changing a weight therefore only adds a step. The steps run when the weight is read, a chunk at a time. A runtime needs
real bytes to map, so ``Weights.place`` writes changed weights to temporary files, the *scratch space*.
"""

from __future__ import annotations

import itertools
import math
import os
import tempfile
import threading
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from autocast.arrays import BFLOAT16, FLOAT, FLOAT16
from autocast.errors import ModelError, brief
from autocast.files import Bytes, Spool, require_room
from autocast.runtime import session
from autocast.system import thread_pool

SMALLEST_ON_DISK = 4096  # bytes; shape inference and ONNX Runtime need small tensors in the proto
MAX_ELEMENTS_TO_COPY = 16  # so small a constant is copied instead of cast or scaled, so that fusions still see it
CHUNK_BYTES = 1 << 20
_MAX_MAPPED_FILES = 32  # well below the usual limit on open files
_LARGE_MODEL = 1 << 30  # bytes
_MAX_WATCHED_FILES = 8  # checked before every run, so a model with a file for each weight is only sampled

Array = NDArray[Any]


@dataclass(frozen=True)
class Scale:
    """Multiplies by ``2 ** exponent``."""

    exponent: int

    def __call__(self, values: Array) -> Array:
        return values * np.float32(2.0**self.exponent)


@dataclass(frozen=True)
class Clamp:
    """Limits finite values to ``[-limit, limit]``. Infinity stays, since every float format holds it."""

    limit: float

    def __call__(self, values: Array) -> Array:
        return np.where(np.isinf(values), values, np.clip(values, -self.limit, self.limit))


@dataclass(frozen=True)
class Retype:
    """Casts to an ONNX element type."""

    onnx_type: int

    def __call__(self, values: Array) -> Array:
        source = FLOAT if self.onnx_type == FLOAT16 else FLOAT16
        is_between_fp32_and_fp16 = self.onnx_type != BFLOAT16 and values.dtype == numpy_type(source)
        if is_between_fp32_and_fp16 and values.size >= SMALLEST_ON_DISK:
            return session.cast(values, source, self.onnx_type)  # the same bits as NumPy's, and faster
        return values.astype(numpy_type(self.onnx_type))


@dataclass(frozen=True)
class KeepPositive:
    """Raises tiny positive values to the smallest that a 16-bit type holds. A quantization scale may not be zero."""

    onnx_type: int

    def __call__(self, values: Array) -> Array:
        least = np.uint16(1).view(numpy_type(self.onnx_type)).astype(np.float32)
        return np.where(values > 0, np.maximum(values, least), values)


@dataclass(frozen=True)
class RoundToTF32:
    """Rounds FP32 values to TF32, which has the 11 significant bits of FP16 and the range of FP32."""

    def __call__(self, values: Array) -> Array:
        bits = values.view(np.uint32)
        rounded = ((bits + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)
        return np.where(np.isfinite(rounded), rounded, values)


Step = Scale | Clamp | KeepPositive | Retype | RoundToTF32


@dataclass(frozen=True)
class Extent:
    """A range of bytes in a file."""

    path: Path
    offset: int
    length: int


@dataclass(frozen=True)
class _LazyTensor:
    source: Extent
    source_type: int
    steps: tuple[Step, ...] = ()


def numpy_type(onnx_type: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(onnx_type))


def is_on_disk(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def point_at(tensor: TensorProto, location: str, extent: tuple[int, int] | None = None) -> None:
    """Make ``tensor`` external data. ``extent`` is its offset and length."""
    _clear_values(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    if extent is not None:
        offset, length = extent
        tensor.external_data.add(key="offset", value=str(offset))
        tensor.external_data.add(key="length", value=str(length))


def embed(tensor: TensorProto, raw: bytes) -> None:
    """Make ``tensor`` hold these bytes itself."""
    _clear_values(tensor)
    tensor.raw_data = raw


def _clear_values(tensor: TensorProto) -> None:
    for name in ("raw_data", "float_data", "int32_data", "external_data", "data_location"):
        tensor.ClearField(name)


def as_bytes(values: Array) -> memoryview:
    """Return the array's content as bytes, for writing or comparing."""
    if values.dtype.hasobject:  # strings, whose memory holds only pointers
        return memoryview(repr(values.tolist()).encode())
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _stamp(status: os.stat_result) -> object:
    """Return a value that changes when the file is written to."""
    return status.st_size, status.st_mtime_ns


def _changed(path: Path) -> ModelError:
    return ModelError(f"{path}: the file has changed since it was loaded. Convert again.")


class Weights:
    """The lazy tensors of one source model and of all that is derived from it."""

    def __init__(self) -> None:
        self._tensors: list[_LazyTensor] = []
        self._placed: dict[_LazyTensor, Extent] = {}  # those that were written to scratch space
        self._batches: dict[Spool, list[_LazyTensor]] = {}  # the same tensors, by their scratch file
        self._stamps: dict[Path, object] = {}  # of the user's files, when they were loaded
        self._squares: dict[object, tuple[Array, Array]] = {}
        self._spool = Spool()
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        """Include the weights that exist only in scratch space, which ends with this process."""
        spilled = {lazy.source for lazy in self._tensors if lazy.source.path not in self._stamps}
        contents = {extent: b"".join(self._read(extent)) for extent in spilled}
        return {"tensors": self._tensors, "stamps": self._stamps, "spilled": contents}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Weights.__init__(self)
        self._stamps = state["stamps"]
        moved = {extent: Extent(*self._spool.append([raw]), len(raw)) for extent, raw in state["spilled"].items()}
        self._tensors = [replace(lazy, source=moved.get(lazy.source, lazy.source)) for lazy in state["tensors"]]

    def check_unchanged(self) -> None:
        """Raise if a source file was written to. A runtime that has mapped it would crash or be wrong."""
        for path, stamp in itertools.islice(self._stamps.items(), _MAX_WATCHED_FILES):
            with suppress(OSError):  # a file that was removed stays mapped
                if _stamp(path.stat()) != stamp:
                    raise _changed(path)

    @property
    def files(self) -> list[Path]:
        """The user's files that the weights are read from."""
        return list(self._stamps)

    @property
    def is_large(self) -> bool:
        """Whether the weights are so large that scratch space should hold only one changed copy at a time."""
        return sum(source.length for source in {lazy.source for lazy in self._tensors}) > _LARGE_MODEL

    def refer(self, tensor: TensorProto, source: Extent) -> None:
        """Make ``tensor`` a lazy tensor for bytes in one of the user's files."""
        if source.path not in self._stamps:
            self._stamps[source.path] = _stamp(source.path.stat())
        self._assign(tensor, _LazyTensor(source, tensor.data_type))

    def spill(self, tensor: TensorProto, raw: Bytes) -> None:
        """Move ``raw`` from memory to scratch space, and make ``tensor`` a lazy tensor for it."""
        source = Extent(*self._spool.append([raw]), len(raw))
        self._assign(tensor, _LazyTensor(source, tensor.data_type))

    def tensor_of(self, values: Array, name: str = "") -> TensorProto:
        """Return a new tensor, which is lazy if it is large."""
        tensor = numpy_helper.from_array(values, name)
        if len(tensor.raw_data) >= SMALLEST_ON_DISK:
            self.spill(tensor, tensor.raw_data)
        return tensor

    def change(self, tensor: TensorProto, *steps: Step) -> None:
        """Apply steps to a tensor: at once if it is in the proto, and whenever it is read if it is on disk."""
        if is_on_disk(tensor):
            lazy = self._lazy(tensor)
            self._assign(tensor, _LazyTensor(lazy.source, lazy.source_type, lazy.steps + steps))
        else:
            values = numpy_helper.to_array(tensor).reshape(-1)
            embed(tensor, _apply(steps, values).tobytes())
        for step in steps:
            if isinstance(step, Retype):
                tensor.data_type = step.onnx_type

    def is_only_retyped(self, original: TensorProto, derived: TensorProto) -> bool:
        """Whether two tensors on disk read the same bytes, and differ by rounding alone. This reads no values."""
        if not is_on_disk(original) or not is_on_disk(derived):
            return False
        first, second = self._lazy(original), self._lazy(derived)
        steps = first.steps + second.steps
        return first.source == second.source and all(isinstance(step, Retype | KeepPositive) for step in steps)

    def length(self, tensor: TensorProto) -> int:
        """Return the tensor's size in bytes."""
        if is_on_disk(tensor) and not self._lazy(tensor).steps:
            return self._lazy(tensor).source.length
        if tensor.HasField("raw_data"):
            return len(tensor.raw_data)
        return math.prod(tensor.dims) * numpy_type(tensor.data_type).itemsize

    def chunks(self, tensor: TensorProto) -> Iterator[Array]:
        """Yield the values as flat arrays, in bounded memory."""
        if not is_on_disk(tensor):
            yield numpy_helper.to_array(tensor).reshape(-1)
            return
        lazy = self._lazy(tensor)
        for raw in self._read(lazy.source):
            values = np.frombuffer(raw, numpy_type(lazy.source_type))
            yield _apply(lazy.steps, values)

    def values(self, tensor: TensorProto) -> Array:
        """Return all the values at once, in the tensor's shape."""
        return np.concatenate(list(self.chunks(tensor))).reshape(tuple(tensor.dims))

    def sums_of_squares(self, tensor: TensorProto) -> tuple[Array, Array]:
        """Return the sums of a weight's squares for each entry of its first axis, and for each of its second.

        This reads the weight once, in bounded memory, and remembers the answer for all its retyped forms.
        """
        rows, columns, *kernel = tensor.dims
        lazy = self._lazy(tensor) if is_on_disk(tensor) else None
        key = lazy and (lazy.source, tuple(step for step in lazy.steps if not isinstance(step, Retype)))
        if key in self._squares:
            return self._squares[key]
        row_length = columns * math.prod(kernel)
        by_row, by_column = [], np.zeros(row_length)
        rest = np.zeros(0, np.float32)
        for chunk in self.chunks(tensor):
            values = np.concatenate([rest, chunk.astype(np.float32, copy=False)])
            whole = len(values) - len(values) % row_length
            block, rest = values[:whole].reshape(-1, row_length), values[whole:]
            by_row.append(np.einsum("ij,ij->i", block, block))
            by_column += np.einsum("ij,ij->j", block, block)
        sums = np.concatenate(by_row).reshape(rows), by_column.reshape(columns, -1).sum(1)
        if key is not None:
            self._squares[key] = sums
        return sums

    def load_into(self, tensor: TensorProto) -> None:
        """Make a tensor that is on disk hold its bytes itself."""
        embed(tensor, b"".join(self.raw(tensor)))

    def raw(self, tensor: TensorProto) -> Iterator[Bytes]:
        """Yield in chunks the bytes of a tensor that is on disk."""
        lazy = self._lazy(tensor)
        if lazy.steps:
            return map(as_bytes, self.chunks(tensor))
        return self._read(lazy.source)

    def place(self, tensors: Sequence[TensorProto], *, in_scratch: bool = False) -> list[Extent]:
        """Return where a runtime can map each tensor's bytes.

        A changed weight is first written to scratch space, unless it is already there. With ``in_scratch``, all are.
        """
        lazies = [self._lazy(tensor) for tensor in tensors]
        to_write = {lazy: tensor for lazy, tensor in zip(lazies, tensors, strict=True) if lazy.steps or in_scratch}
        with self._lock:
            self._place_missing(to_write)
            return [self._placed[lazy] if lazy in to_write else lazy.source for lazy in lazies]

    def free_scratch(self, but: Container[_LazyTensor] = ()) -> None:
        """Delete the scratch files of changed weights, except those that are at least half filled by ``but``."""
        with self._lock:
            for spool, lazies in list(self._batches.items()):
                needed = sum(lazy.source.length for lazy in lazies if lazy in but)
                if 2 * needed < sum(lazy.source.length for lazy in lazies):
                    del self._batches[spool]
                    for lazy in lazies:
                        self._placed.pop(lazy, None)

    def mapped(self, tensors: Sequence[TensorProto]) -> list[Array]:
        """Return the tensors as memory-mapped views of their files."""
        # Each mapping holds a file descriptor, so weights from many files are first gathered in the scratch file.
        in_scratch = len(self._stamps) > _MAX_MAPPED_FILES
        extents = self.place(tensors, in_scratch=in_scratch)
        paths = {extent.path for extent in extents}
        files = {path: np.asarray(np.memmap(path, mode="r")) for path in paths}
        return [
            np.ndarray(tuple(tensor.dims), numpy_type(tensor.data_type), files[extent.path].data, extent.offset)
            for tensor, extent in zip(tensors, extents, strict=True)
        ]

    def _place_missing(self, to_write: Mapping[_LazyTensor, TensorProto]) -> None:
        if all(lazy in self._placed for lazy in to_write):
            return
        if self.is_large:
            self.free_scratch(but=to_write)
        missing = [tensor for lazy, tensor in to_write.items() if lazy not in self._placed]
        missing.sort(key=self.length, reverse=True)  # so that the threads end together
        size = sum(map(self.length, missing))
        require_room(Path(tempfile.gettempdir()), size, "scratch data", "Point TMPDIR at a larger disk.")
        spool = Spool()
        self._batches[spool] = list(map(self._lazy, missing))

        def write(tensor: TensorProto) -> None:
            self._placed[self._lazy(tensor)] = Extent(*spool.append(self.raw(tensor)), self.length(tensor))

        with thread_pool() as pool:
            list(pool.map(write, missing))

    def _assign(self, tensor: TensorProto, lazy: _LazyTensor) -> None:
        with self._lock:
            point_at(tensor, f"#{len(self._tensors)}")
            self._tensors.append(lazy)

    def _lazy(self, tensor: TensorProto) -> _LazyTensor:
        location = tensor.external_data[0].value
        return self._tensors[int(location.removeprefix("#"))]

    def _read(self, extent: Extent) -> Iterator[bytes]:
        try:
            with extent.path.open("rb") as file:
                stamp_at_load = self._stamps.get(extent.path)  # the scratch file has none
                if stamp_at_load is not None and stamp_at_load != _stamp(os.fstat(file.fileno())):
                    raise _changed(extent.path)
                file.seek(extent.offset)
                for done in range(0, extent.length, CHUNK_BYTES):
                    yield file.read(min(CHUNK_BYTES, extent.length - done))
        except OSError as error:
            raise ModelError(f"{extent.path}: cannot read the model's weights: {brief(error)}.") from error


def _apply(steps: tuple[Step, ...], values: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        for step in steps:
            values = step(values)
    return values
