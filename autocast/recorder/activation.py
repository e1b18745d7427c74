"""Installs the hooks once the application has imported ONNX Runtime.

Importing ONNX Runtime or NumPy at start-up would slow down every Python process that the application starts, and would
come before any environment variables that the application sets for them. So an import hook waits for ONNX Runtime's
session module, and the rest of this package is imported only then.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

SWAPS_VARIABLE = "AUTOCAST_SWAPS"  # the file with the orders of ``compare``, as swapping.py describes them
PREFIX_VARIABLE = "AUTOCAST_RECORDING"  # the common prefix of the paths of the folders to record into
_SESSION_MODULE = "onnxruntime.capi.onnxruntime_inference_collection"


class Activation:
    """Keeps hooks installed from the import of ONNX Runtime until ``stop``.

    ``install`` gets the session module, and returns the functions that undo its work. Until that module is imported,
    this object is a finder on ``sys.meta_path``.
    """

    def __init__(self, install: Callable[[ModuleType], list[Callable[[], None]]]) -> None:
        self._install = install
        self._undo: list[Callable[[], None]] = []
        if _SESSION_MODULE in sys.modules:
            self._undo = install(sys.modules[_SESSION_MODULE])
        else:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        while self._undo:
            self._undo.pop()()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _SESSION_MODULE:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_start(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _SESSION_MODULE:
                self._undo += self._install(module)

        loader.exec_module = execute_and_start
        return spec


def start_recording(prefix: str) -> Activation:
    """Record the calls of this process into folders whose paths begin with ``prefix``."""

    def install(module: ModuleType) -> list[Callable[[], None]]:
        from .hooks import Hooks
        from .writer import Recorder

        recorder = Recorder(prefix)
        return [recorder.close, Hooks(module, recorder).remove]

    return Activation(install)


def _start_swapping(module: ModuleType) -> list[Callable[[], None]]:
    from .hooks import Hooks
    from .swapping import Swaps

    return [Hooks(module, Swaps(module, os.environ[SWAPS_VARIABLE])).remove]


def start_as_the_environment_says() -> None:
    if PREFIX_VARIABLE in os.environ:
        start_recording(os.environ[PREFIX_VARIABLE])
    if SWAPS_VARIABLE in os.environ:
        Activation(_start_swapping)
