"""Runs the libraries that fuse attention, skip norms and the like into ONNX Runtime's own operators.

They run in a child process, because they print, configure logging, extend ``sys.path`` and import modules under
common names such as ``onnx_model``. Models travel as files, since a protobuf message cannot exceed 2 GB.
"""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, cast

import onnx
from onnx import ModelProto

from autocast.errors import ModelError, UsageError, brief
from autocast.log import progress
from autocast.runtime.child import Child, ChildCrashError
from autocast.runtime.providers import onnxruntime

_child = Child()  # it stays alive between models, because the fusers take seconds to import

# ONNX Runtime's fuser has a set of patterns for each type of model, of which `bert` is the most general. These are the
# others that read the number of heads from the graph. Those for T5 and for diffusion models are left out, because they
# write operators that have no CPU kernel, so that their models could not be verified.
OTHER_MODEL_TYPES = {"onnxruntime": ("bart", "clip", "conformer")}


class Fuser(NamedTuple):
    """A library that fuses, and the type of model whose patterns it uses, if that is not its default."""

    library: str
    model_type: str | None = None

    def __str__(self) -> str:
        return f"{self.library} for {self.model_type}" if self.model_type else self.library


def require_fusers() -> None:
    """Raise if the optional libraries that ``--fuse`` needs are not installed."""
    if find_spec("onnxscript") is None or find_spec("sympy") is None:
        raise UsageError("--fuse needs onnxscript and SymPy. Install onnx-autocast with its extra 'fuse'.")


def _by_onnxscript(model: ModelProto) -> ModelProto:
    import onnx_ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    fused, _ = optimize_for_ort(onnx_ir.from_proto(model))
    return cast(ModelProto, onnx_ir.to_proto(fused))


def _by_onnx_runtime(model: ModelProto, model_type: str) -> ModelProto:
    # In ONNX Runtime 1.32, onnxruntime.transformers imports its modules by their bare names, and puts its folder at
    # the end of sys.path. Any other module with such a name would be imported in their place.
    own_folder = str(Path(onnxruntime().__file__).with_name("transformers"))
    if own_folder not in sys.path:
        sys.path.insert(0, own_folder)
    from onnxruntime.transformers.optimizer import FusionOptions, optimize_by_fusion

    options = FusionOptions(model_type)
    options.use_raw_attention_mask(True)  # otherwise the mask becomes a length, which is wrong for left padding
    fused = optimize_by_fusion(model, model_type, optimization_options=options)
    fused.topological_sort(is_deterministic=True)
    return cast(ModelProto, fused.model)


def _fuse_file(name: str, model_type: str | None, source: Path, target: Path) -> None:
    """Fuse the model at ``source`` and save it as ``target``. This runs in the child."""
    logging.disable(logging.CRITICAL)  # the fusers log each pattern that does not match
    try:
        model = onnx.load(source)
        fused = _by_onnxscript(model) if name == "onnxscript" else _by_onnx_runtime(model, model_type or "bert")
        onnx.save(fused, target, save_as_external_data=True, convert_attribute=True)
    except Exception as error:
        raise ModelError(f"it stops with {type(error).__name__}: {brief(error)}") from error


@contextmanager
def _counting_seconds(title: str) -> Iterator[None]:
    """Show the time that the block has taken so far. A fuser may work for minutes, and reports no progress itself."""
    done = threading.Event()

    def count() -> None:
        with progress(title, None, "second") as step:
            while not done.wait(1):
                step()

    counter = threading.Thread(target=count)
    counter.start()
    try:
        yield
    finally:
        done.set()
        counter.join()


def run_fuser(name: str, path: Path, model_type: str | None = None) -> ModelProto:
    """Return the model at ``path`` as that fuser rewrites it. Any failure of the fuser raises ``ModelError``.

    The child writes its result beside ``path``, which must therefore be an absolute path in a scratch folder.
    """
    target = path.with_suffix(".fused.onnx")
    try:
        with _counting_seconds(f"Fusing with {name}"):
            _child.call(_fuse_file, name, model_type, path, target)
    except ChildCrashError as crash:
        raise ModelError(f"it crashes with exit code {crash.exit_code}") from None
    return onnx.load(target)
