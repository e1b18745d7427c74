"""Finds the arrays in .npy and .npz files without reading or unpickling them."""

from __future__ import annotations

import io
import re
import struct
import tokenize
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from autocast.base.errors import CalibrationDataError
from autocast.base.files import Spool
from autocast.data.columns import Column, Compressed, Header, OnDisk
from autocast.ir.weights import Array

MAX_HEADER_BYTES = 10_000
MAX_ARRAY_BYTES = 1 << 40
NPY_MAGIC, ZIP_MAGIC = b"\x93NUMPY", b"PK"
_LOCAL_HEADER = struct.Struct("<26xHH")  # a zip member's, ending in the lengths of its name and extras


def read_header(stream: IO[bytes], size: int, subject: str) -> tuple[Header, int]:
    """The header of an .npy stream of ``size`` bytes, and the offset of its values."""
    start = io.BytesIO(stream.read(MAX_HEADER_BYTES + 12))  # so that a false header length costs nothing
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
    if min(shape, default=0) < 0 or max((header.bytes, *shape)) > MAX_ARRAY_BYTES or not dtype.itemsize:
        raise CalibrationDataError(f"{subject} claims the shape {list(shape)}, beyond the limit of 1 TiB.")
    if header.bytes > size - start.tell():
        raise CalibrationDataError(
            f"{subject} is truncated: the shape {list(shape)} needs {header.bytes:,} bytes, but there are "
            f"{size - start.tell():,}. Save or copy it again."
        )
    return header, start.tell()


def from_bytes(raw: bytes, subject: str) -> Array:
    header, offset = read_header(io.BytesIO(raw), len(raw), subject)
    values = np.frombuffer(memoryview(raw)[offset : offset + header.bytes], header.dtype)
    return values.reshape(header.shape, order="F" if header.fortran else "C")


def open_npy(path: Path) -> Column:
    with path.open("rb") as file:
        header, offset = read_header(file, path.stat().st_size, f"{path}: the array")
    return OnDisk(header, path, offset)


def open_npz(path: Path, spool: Spool, is_wanted: Callable[[str], bool]) -> dict[str, Column | list[Column]]:
    """A member that is not wanted may hold anything. Only its name is kept, for a note or a suggestion."""
    columns: dict[str, Column | list[Column]] = {}
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename
            if name.endswith("data.pkl"):
                raise CalibrationDataError(
                    f"{path}: this is a PyTorch pickle, which is never loaded. Save the tensors with np.savez."
                )
            if not name.endswith(".npy") or re.match(r"__MACOSX/", name) or PurePosixPath(name).name[:2] == "._":
                continue
            key, stored = name.removesuffix(".npy"), member.compress_type == zipfile.ZIP_STORED
            if not is_wanted(key):
                columns[key] = []
                continue
            size = min(member.file_size, member.compress_size) if stored else member.file_size
            with archive.open(member) as stream:
                header, offset = read_header(stream, size, f"{path}: '{key}'")
            if stored:
                file.seek(member.header_offset)
                extra = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
                columns[key] = OnDisk(header, path, member.header_offset + _LOCAL_HEADER.size + extra + offset)
            else:
                columns[key] = Compressed(header, path, name, offset, spool)
    return columns
