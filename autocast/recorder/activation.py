"""Starts recording once the application has imported ONNX Runtime. An application that never does pays nothing."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PREFIX_VARIABLE = "AUTOCAST_RECORDING"  # how the path of each process's own folder begins
_SESSION_MODULE = "onnxruntime.capi.onnxruntime_inference_collection"


class Activation:
    """Records from now until ``stop``. Until ONNX Runtime is imported, it waits as an import hook."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._undo: list[Callable[[], None]] = []
        if _SESSION_MODULE in sys.modules:
            self._start(sys.modules[_SESSION_MODULE])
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
                self._start(module)

        loader.exec_module = execute_and_start
        return spec

    def _start(self, module: ModuleType) -> None:
        from .hooks import Hooks
        from .writer import Recorder

        recorder = Recorder(self._prefix)
        self._undo += [recorder.close, Hooks(module, recorder).remove]


def record_as_the_environment_says() -> None:
    if PREFIX_VARIABLE in os.environ:
        Activation(os.environ[PREFIX_VARIABLE])
