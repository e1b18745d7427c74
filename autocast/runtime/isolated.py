"""Loads and runs models with ONNX Runtime's default options, in a child process that a faulty optimiser may crash.

The child takes a while to start, so all the models of this process share one.
"""

from __future__ import annotations

from pathlib import Path

from autocast.base.arrays import Feed, Outputs
from autocast.base.errors import ModelError
from autocast.runtime.child import Child, ChildCrashError
from autocast.runtime.library import onnxruntime
from autocast.runtime.session import run_with_defaults

_child = Child(warm_up=onnxruntime)


def start() -> None:
    """Start the child now, so that it imports ONNX Runtime while this process does other work."""
    _child.start()


def run_isolated(model: bytes, folder: Path | None, feed: Feed, optimise: bool) -> Outputs:
    """Load a model as an application would, and run one feed. A crash raises ``ModelError``."""
    try:
        return _child.call(run_with_defaults, model, folder and folder.absolute(), feed, optimise)
    except ChildCrashError as crash:
        raise ModelError(f"ONNX Runtime crashes on the model, with exit code {crash.exit_code}.") from None
