"""Hands the application other models than those that it opens, and leaves a trace of what they give."""

from __future__ import annotations

import functools
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from .digests import model_digest
from .hooks import Listener, float_arrays

TRACE_PREFIX = "trace-"
_SAMPLED_VALUES = 256


class Swaps(Listener):
    """Its file holds the ``models``, as a path or null for each digest, and the ``device`` to run those on."""

    def __init__(self, module: ModuleType, path: str) -> None:
        self._folder = Path(path).parent
        orders = json.loads(Path(path).read_bytes())
        self._models: dict[str, str | None] = orders["models"]
        self._device: dict[str, Any] | None = orders["device"]
        self._traces: dict[int, Path] = {}  # by process, since a forked one inherits this
        module.InferenceSession.__init__ = self._swapping(module.InferenceSession.__init__)

    def add(self, session: Any, feed: dict[str, Any], outputs: dict[str, Any]) -> None:
        digest = vars(session).get("_autocast_swapped")
        if digest is None:
            return
        samples = {}
        for name, array in float_arrays(outputs).items():
            step = max(array.size // _SAMPLED_VALUES, 1) | 1
            samples[name] = [array.shape, np.asarray(array.flat[::step], float).tolist()]
        trace = self._traces.setdefault(os.getpid(), self._folder / f"{TRACE_PREFIX}{time.time_ns()}-{os.getpid()}")
        with trace.open("a", encoding="utf-8") as file:
            file.write(json.dumps([digest, samples]) + "\n")

    def _swapping(self, create: Any) -> Any:
        @functools.wraps(create)
        def create_another(session: Any, path_or_bytes: Any, *positional: Any, **named: Any) -> None:
            digest = None
            with suppress(OSError, TypeError):  # ONNX Runtime says what is wrong with it
                digest = model_digest(path_or_bytes)
            other = self._models.get(digest or "")
            if other is not None and self._device is not None:
                self._create_on_the_device(create, session, other, self._device)
            elif other is not None:
                with _writing_no_cache(positional[0] if positional else named.get("sess_options")):
                    create(session, other, *positional, **named)
            else:
                create(session, path_or_bytes, *positional, **named)
            if digest in self._models:
                vars(session)["_autocast_swapped"] = digest

        return create_another

    def _create_on_the_device(self, create: Any, session: Any, path: str, device: dict[str, Any]) -> None:
        onnxruntime = sys.modules["onnxruntime"]  # the application's own

        settings, name = onnxruntime.SessionOptions(), device["name"]
        if device["library"] is None:
            create(session, path, settings, [(name, device["options"])])
        else:
            if not any(each.ep_name == name for each in onnxruntime.get_ep_devices()):
                onnxruntime.register_execution_provider_library("autocast", device["library"])
            devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == name]
            settings.add_provider_for_devices([devices[device["number"]]], {})
            create(session, path, settings)
        if name not in session.get_providers():
            raise RuntimeError(f"the application's ONNX Runtime does not load {name}, which --verify_on asks for")


@contextmanager
def _writing_no_cache(settings: Any) -> Iterator[None]:
    """An application that saves its optimised model would go on to use ours."""
    path = getattr(settings, "optimized_model_filepath", "")
    if path:
        settings.optimized_model_filepath = ""
    try:
        yield
    finally:
        if path:
            settings.optimized_model_filepath = path
