"""Finds the arrays in .npy and .npz files without reading or unpickling them."""

from __future__ import annotations

import io
import struct
import tokenize
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import numpy as np

from autocast.base.errors import CalibrationDataError
from autocast.base.files import Spool
from autocast.data.columns import Column, Compressed, Header, OnDisk, SharedFile
from autocast.ir.weights import Array

MAX_HEADER_BYTES = 10_000
MAX_ARRAY_BYTES = 1 << 40
NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK"
_PREAMBLE_BYTES = 12  # before an .npy header: the magic string, the version and the header's length
_LOCAL_HEADER = struct.Struct("<26xHH")  # a zip member's, ending in the lengths of its name and extras


class ParsedHeader(NamedTuple):
    header: Header
    values_offset: int


def read_header(stream: IO[bytes], size: int, subject: str) -> ParsedHeader:
    """The header of an .npy stream of ``size`` bytes, and the offset of its values."""
    # The read is bounded, so that a false header length costs nothing.
    start = io.BytesIO(stream.read(_PREAMBLE_BYTES + MAX_HEADER_BYTES))
    try:
        major, _ = np.lib.format.read_magic(start)
        parse = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            shape, fortran, dtype = parse(start, max_header_size=MAX_HEADER_BYTES)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise CalibrationDataError(f"{subject} has a damaged or oversized .npy header. Save it again.") from error
    if dtype.hasobject:
        raise CalibrationDataError(
            f"{subject} holds pickled Python objects, which are never loaded. Save a dict of arrays with "
            "np.savez(file, **arrays), and samples of different shapes as a folder of .npz files."
        )
    header = Header(shape, dtype, fortran)
    is_negative = min(shape, default=0) < 0
    is_too_large = max((header.bytes, *shape)) > MAX_ARRAY_BYTES
    if is_negative or is_too_large or not dtype.itemsize:
        raise CalibrationDataError(f"{subject} claims the shape {list(shape)}, beyond the limit of 1 TiB.")
    values_offset = start.tell()
    available = size - values_offset
    if header.bytes > available:
        raise CalibrationDataError(
            f"{subject} is truncated: the shape {list(shape)} needs {header.bytes:,} bytes, but there are "
            f"{available:,}. Save or copy it again."
        )
    return ParsedHeader(header, values_offset)


def from_bytes(raw: bytes, subject: str) -> Array:
    """The array in the bytes of an .npy file."""
    header, offset = read_header(io.BytesIO(raw), len(raw), subject)
    values = np.frombuffer(memoryview(raw)[offset : offset + header.bytes], header.dtype)
    return values.reshape(header.shape, order=header.order)


def open_npy(path: Path) -> Column:
    with path.open("rb") as file:
        header, offset = read_header(file, path.stat().st_size, f"{path}: the array")
    return OnDisk(header, path, offset)


def open_npz(path: Path, spool: Spool, is_wanted: Callable[[str], bool]) -> dict[str, Column | list[Column]]:
    """The archive's arrays, by name.

    A member that is not wanted may hold anything. Only its name is kept, for a note or a suggestion.
    """
    columns: dict[str, Column | list[Column]] = {}
    shared = SharedFile(lambda: zipfile.ZipFile(path))
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename
            if name.endswith("data.pkl"):
                raise CalibrationDataError(
                    f"{path}: this is a PyTorch pickle, which is never loaded. Save the tensors with np.savez."
                )
            if not name.endswith(".npy") or _is_macos_metadata(name):
                continue
            key = name.removesuffix(".npy")
            if not is_wanted(key):
                columns[key] = []
                continue
            is_compressed = member.compress_type != zipfile.ZIP_STORED
            size = member.file_size if is_compressed else min(member.file_size, member.compress_size)
            with archive.open(member) as stream:
                header, offset = read_header(stream, size, f"{path}: '{key}'")
            if is_compressed:
                columns[key] = Compressed(header, shared, name, offset, spool)
            else:
                columns[key] = OnDisk(header, path, _content_offset(file, member) + offset)
    return columns


def _is_macos_metadata(member_name: str) -> bool:
    return member_name.startswith("__MACOSX/") or PurePosixPath(member_name).name.startswith("._")


def _content_offset(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Where a member's content begins in the archive's file."""
    file.seek(member.header_offset)
    name_length, extras_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return member.header_offset + _LOCAL_HEADER.size + int(name_length) + int(extras_length)
