"""Identifies a model by its content, so that it is recognised under any name and in any folder.

The digest covers every byte of the model and of each external data file that the model names. Two fine-tuned models
may differ only in a small last layer, or only in their data files, so no byte is skipped.
"""

from __future__ import annotations

import hashlib
import mmap
import os
import re
from typing import Any

DIGEST_ATTRIBUTE = "_autocast_digest"  # set on the session itself, because a subclass may not be hashable
_DIGITS = 32
_BLOCK_BYTES = 1 << 20
_DATA_FOLDER_OPTION = "session.model_external_initializers_file_folder_path"

# The application may lack the onnx package, so the serialised model is searched instead of parsed. External data has
# an entry with the key "location" (field 1) and a path (field 2), whose length is a varint of one or two bytes.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")


def model_digest(source: str | os.PathLike[str] | bytes, session_options: Any = None) -> str:
    """Return the digest of a model, given as a path or as bytes, together with its external data files.

    ``session_options`` are the ONNX Runtime options that load the model. They may name the folder of the data files.
    """
    if isinstance(source, bytes):
        digest = hashlib.sha256(source)
        locations = _data_locations(source)
        folder = _data_folder(session_options)
    else:
        digest = hashlib.sha256()
        _add_file(digest, source)
        with open(source, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            locations = _data_locations(content)
        folder = os.path.dirname(source)
    for location in locations:
        path = os.path.join(folder, location)
        if os.path.isfile(path):  # the model's metadata may also have a key "location"
            _add_file(digest, path)
    return digest.hexdigest()[:_DIGITS]


def session_digest(session: Any) -> str:
    """Return the digest of the model that a session runs. The files are read only on the first request."""
    if DIGEST_ATTRIBUTE not in vars(session):
        try:
            digest = model_digest(session._model_path or session._model_bytes, session._sess_options)
        except (OSError, ValueError):  # the session is older than the recording, and its file is gone or emptied
            names = [value.name for value in (*session.get_inputs(), *session.get_outputs())]
            digest = model_digest(repr((session._model_path, names)).encode())
        vars(session)[DIGEST_ATTRIBUTE] = digest
    return str(vars(session)[DIGEST_ATTRIBUTE])


def _add_file(digest: Any, path: str | os.PathLike[str]) -> None:
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)


def _data_locations(model: bytes | mmap.mmap) -> list[str]:
    """Return the relative paths of the external data files that a serialised model names, in sorted order."""
    locations = set()
    for entry in _LOCATION.finditer(model):
        length = sum((byte & 0x7F) << (7 * position) for position, byte in enumerate(entry[1]))
        location = model[entry.end() : entry.end() + length]
        locations.add(location.decode("utf-8", "replace"))
    return sorted(location for location in locations if not os.path.isabs(location))


def _data_folder(session_options: Any) -> str:
    """Return the folder in which ONNX Runtime looks for the data files of a model that is given as bytes."""
    try:
        return str(session_options.get_session_config_entry(_DATA_FOLDER_OPTION))
    except (AttributeError, RuntimeError):  # there are no options, or they lack the entry
        return os.curdir
