"""Runs a model through Polygraphy's runner, on a session that is built here."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from polygraphy.backend.onnxrt import OnnxrtRunner

from autocast.arrays import Feed, Outputs
from autocast.errors import AutocastError, ModelError, NoKernelError, ProviderError, RunError, brief
from autocast.log import logger
from autocast.runtime.child import Child, ChildCrashError
from autocast.runtime.providers import FATAL_ONLY, INSTALL_CUDA, Backend, create_session, one_node_model, onnxruntime

# Runs a model through Polygraphy's runner, on a session that is built here.

_NO_KERNEL = re.compile(r"NOT_IMPLEMENTED|not a registered function/op|No Op registered|Provider type for")
_NO_CUDNN = re.compile(r"cuDNN is unavailable|libcudnn\S*: cannot open|cudnn64_\d+\.dll")
_NEWEST_OPSET = re.compile(r"official support for domain ai\.onnx is till opset (\d+)")
_NEWEST_IR = re.compile(r"max supported IR version: (\d+)")
_CPP_LOCATION = re.compile(r"/onnxruntime_src/\S+:\d+ (?:.*?\)(?: const)? (?:\[with .*?\] )?)?")
_STATUS_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_MAX_THREADS = 32
_SPINNING = "session.intra_op.allow_spinning"  # of idle threads, which would take the cores from our other work
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


@dataclass(frozen=True)
class Tuning:
    optimise: bool  # whether ONNX Runtime optimises the graph
    pack: bool  # whether it prepacks the weights
    concurrent_runs: int  # how many runs go on at once
    pool_memory: bool = False  # whether it keeps freed memory for later runs


def _cores() -> int:
    """How many cores this process may use, which under Slurm is fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class _Runner(OnnxrtRunner):  # type: ignore[misc]
    def __init__(self, session: Any) -> None:
        super().__init__(session)
        self.run_options = onnxruntime().RunOptions()
        self.run_options.log_severity_level = FATAL_ONLY

    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        # The base class takes no sequences, and imports PyTorch wherever that is installed.
        names = [output.name for output in self.sess.get_outputs()]
        values = self.sess.run(None, feed_dict, self.run_options)
        return dict(zip(names, values, strict=True))


def _default_settings(folder: Path | None, optimise: bool) -> Any:
    ort = onnxruntime()
    settings = ort.SessionOptions()
    settings.log_severity_level = FATAL_ONLY
    settings.intra_op_num_threads = min(_cores(), _MAX_THREADS)
    if not optimise:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if folder is not None:
        settings.add_session_config_entry(_WEIGHTS_FOLDER, os.fsencode(folder))
    return settings


def _settings(folder: Path | None, tuning: Tuning) -> Any:
    """The settings for measuring."""
    settings = _default_settings(folder, tuning.optimise)
    settings.add_session_config_entry(_SPINNING, "0")
    # In this order a probe runs right after its tensor is made, which can then be freed.
    settings.execution_order = onnxruntime().ExecutionOrder.PRIORITY_BASED
    # Planning memory for each new input shape takes time that is quadratic in the probes. DirectML forbids it.
    settings.enable_mem_pattern = False
    settings.enable_cpu_mem_arena = tuning.pool_memory
    other_runs = tuning.concurrent_runs - 1  # each of them brings a thread of its own
    settings.intra_op_num_threads = max(settings.intra_op_num_threads - other_runs, 1)
    # Integer kernels would stand in for the float arithmetic of Q/DQ groups, which is what is measured.
    settings.add_session_config_entry("session.disable_quant_qdq", "1")
    settings.add_session_config_entry("session.disable_prepacking", "0" if tuning.pack else "1")
    return settings


def _runtime_message(error: Exception) -> str:
    """ONNX Runtime's message, without the C++ file and function names."""
    text = _CPP_LOCATION.sub("", str(error))
    text = _STATUS_PREFIX.sub("", text)
    return brief(Exception(text))


def _blame_a_missing_cudnn(error: Exception) -> None:
    """The CUDA provider loads cuDNN only when an operator needs it, long after the provider has been tried."""
    if _NO_CUDNN.search(str(error)):
        raise ProviderError(f"The CUDA provider cannot load cuDNN 9, which you get by {INSTALL_CUDA}.") from error


def _blame_a_new_version(error: Exception) -> None:
    """onnx stamps a new model with versions that ONNX Runtime may not know yet."""
    upgrade = "Or upgrade ONNX Runtime."
    if found := _NEWEST_OPSET.search(str(error)):
        raise ModelError(
            f"this ONNX Runtime knows opsets up to {found[1]}, and the model's is newer. Export it at opset {found[1]} "
            f"or below, or run onnx.version_converter.convert_version(model, {found[1]}) on it. {upgrade}"
        ) from error
    if found := _NEWEST_IR.search(str(error)):
        raise ModelError(
            f"this ONNX Runtime knows IR versions up to {found[1]}, and the model's is newer. "
            f"Save it with model.ir_version = {found[1]}. {upgrade}"
        ) from error


def _create(model: bytes, settings: Any, backend: Backend) -> Any:
    try:
        return create_session(model, settings, backend)
    except (AutocastError, MemoryError):
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        _blame_a_missing_cudnn(error)
        _blame_a_new_version(error)
        error_type = NoKernelError if _NO_KERNEL.search(str(error)) else ModelError
        raise error_type(f"ONNX Runtime cannot load the model: {_runtime_message(error)}.") from error


def _load(model: bytes, folder: Path | None, backend: Backend, tuning: Tuning) -> Any:
    """An ``InferenceSession``. A model that fails to load with optimisation is tried again without."""
    if backend.as_deployed:
        settings = _default_settings(folder, optimise=True)
        settings.enable_mem_pattern = all(provider.kind != "dml" for provider in backend.providers)  # which forbids it
        return _create(model, settings, backend)
    try:
        return _create(model, _settings(folder, tuning), backend)
    except ModelError as error:
        if not tuning.optimise:
            raise
        logger.debug("Loading again without optimisation: %s", error)
    return _create(model, _settings(folder, replace(tuning, optimise=False)), backend)


def run_with_defaults(model: bytes, folder: Path | None, feed: dict[str, Any], optimise: bool = True) -> dict[str, Any]:
    """Load a model with the default optimisations and memory plan, as an application would, and run one feed."""
    settings = _default_settings(folder, optimise)
    settings.add_session_config_entry(_SPINNING, "0")
    runner = _Runner(_create(model, settings, Backend()))
    with runner:
        return _infer(runner, feed)


def _infer(runner: _Runner, feed: dict[str, Any]) -> dict[str, Any]:
    try:
        outputs: dict[str, Any] = runner.infer(feed, check_inputs=False)
    except Exception as error:
        _blame_a_missing_cudnn(error)
        raise RunError(_runtime_message(error)) from error
    return outputs


class Session:
    """A loaded model. Its external weights lie under ``folder``, and are mapped rather than copied."""

    def __init__(self, model: bytes, folder: Path | None, backend: Backend, tuning: Tuning) -> None:
        self._runner = _Runner(_load(model, folder, backend, tuning))
        self._runner.activate()

    def run(self, feed: dict[str, Any]) -> dict[str, Any]:
        return _infer(self._runner, feed)

    def interrupt(self) -> None:
        """End the runs that other threads have under way, so that Ctrl-C need not wait for them."""
        self._runner.run_options.terminate = True

    def close(self) -> None:
        self._runner.deactivate()


# Loads and runs models with ONNX Runtime's default options, in a child process that a faulty optimiser may crash.
#
# The child takes a while to start, so all the models of this process share one.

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


# Converts between FP32 and FP16 with ONNX Runtime, which uses the processor's instructions for it.
#
# NumPy gives the same bits, but on most processors takes over five times as long.


@cache
def _session(source: int, target: int) -> Any:
    settings = onnxruntime().SessionOptions()
    settings.intra_op_num_threads = 1
    model = one_node_model("Cast", source, target, to=target)
    return onnxruntime().InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def cast(values: NDArray[Any], source: int, target: int) -> NDArray[Any]:
    """The flat array ``values``, cast from the ONNX element type ``source`` to ``target``."""
    result: NDArray[Any] = _session(source, target).run(None, {"x": values})[0]
    return result
