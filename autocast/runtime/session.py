"""Loads and runs models on ONNX Runtime, through Polygraphy's runner.

Polygraphy's session loader cannot set the options that measuring needs, so the sessions are built here, in two ways:

- ``Session`` is for measuring. Its options keep memory low when most tensors of a model are exposed as outputs.
- ``run_isolated`` is for the load check. It uses the default options, as an application would. A faulty graph
  optimiser can crash the process, so this runs in a child.

ONNX Runtime's exceptions share no base class and quote C++ source locations. They are turned into this package's
errors, with advice where the cause is known.
"""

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

_NO_KERNEL = re.compile(r"NOT_IMPLEMENTED|not a registered function/op|No Op registered|Provider type for")
_NO_CUDNN = re.compile(r"cuDNN is unavailable|libcudnn\S*: cannot open|cudnn64_\d+\.dll")
_NEWEST_OPSET = re.compile(r"official support for domain ai\.onnx is till opset (\d+)")
_NEWEST_IR = re.compile(r"max supported IR version: (\d+)")
_CPP_LOCATION = re.compile(r"/onnxruntime_src/\S+:\d+ (?:.*?\)(?: const)? (?:\[with .*?\] )?)?")
_STATUS_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_MAX_THREADS = 32
_SPINNING = "session.intra_op.allow_spinning"  # spinning idle threads would take the cores from our other work
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


@dataclass(frozen=True)
class Tuning:
    """The session options that differ between one measurement and another."""

    optimise: bool  # whether ONNX Runtime optimises the graph
    pack: bool  # whether it prepacks the weights
    concurrent_runs: int  # how many runs go on at once
    pool_memory: bool = False  # whether it keeps freed memory for later runs


class _Runner(OnnxrtRunner):  # type: ignore[misc]
    def __init__(self, session: Any) -> None:
        super().__init__(session)
        self.run_options = onnxruntime().RunOptions()
        self.run_options.log_severity_level = FATAL_ONLY

    def infer_impl(self, feed_dict: Feed) -> Outputs:
        # Polygraphy 0.53's own method takes no sequence inputs, and imports PyTorch wherever that is installed.
        names = [output.name for output in self.sess.get_outputs()]
        try:
            values = self.sess.run(None, feed_dict, self.run_options)
        except Exception as error:
            _raise_if_cudnn_is_missing(error)
            raise RunError(_runtime_message(error)) from error
        return dict(zip(names, values, strict=True))


def _default_settings(folder: Path | None, optimise: bool) -> Any:
    ort = onnxruntime()
    settings = ort.SessionOptions()
    settings.log_severity_level = FATAL_ONLY
    # Under Slurm, this process may use fewer cores than the machine has.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    settings.intra_op_num_threads = min(cores or 1, _MAX_THREADS)
    if not optimise:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if folder is not None:
        settings.add_session_config_entry(_WEIGHTS_FOLDER, os.fsencode(folder))
    return settings


def _measuring_settings(folder: Path | None, tuning: Tuning) -> Any:
    """Return the session options for a model with many probes, which are the nodes that summarise a tensor."""
    settings = _default_settings(folder, tuning.optimise)
    settings.add_session_config_entry(_SPINNING, "0")
    # In this order each probe runs right after its tensor is computed, so that the tensor can be freed early.
    settings.execution_order = onnxruntime().ExecutionOrder.PRIORITY_BASED
    # ONNX Runtime 1.32 plans memory for each new input shape in time that is quadratic in the number of probes.
    settings.enable_mem_pattern = False
    settings.enable_cpu_mem_arena = tuning.pool_memory
    other_runs = tuning.concurrent_runs - 1  # each of them brings a thread of its own
    settings.intra_op_num_threads = max(settings.intra_op_num_threads - other_runs, 1)
    # Otherwise integer kernels would replace the float arithmetic between Q/DQ nodes, which is what is measured.
    settings.add_session_config_entry("session.disable_quant_qdq", "1")
    settings.add_session_config_entry("session.disable_prepacking", "0" if tuning.pack else "1")
    return settings


def _runtime_message(error: Exception) -> str:
    """Return ONNX Runtime's message without its status code and its C++ file and function names."""
    text = _CPP_LOCATION.sub("", str(error))
    return brief(_STATUS_PREFIX.sub("", text))


def _raise_if_cudnn_is_missing(error: Exception) -> None:
    """Explain a missing cuDNN. The CUDA provider loads it only when an operator needs it, so ``select`` misses this."""
    if _NO_CUDNN.search(str(error)):
        raise ProviderError(f"The CUDA provider cannot load cuDNN 9, which you get by {INSTALL_CUDA}.") from error


def _raise_if_model_is_too_new(error: Exception) -> None:
    """Explain an opset or an IR version that is too new. The onnx package stamps a new model with its latest ones."""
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
        _raise_if_cudnn_is_missing(error)
        _raise_if_model_is_too_new(error)
        error_type = NoKernelError if _NO_KERNEL.search(str(error)) else ModelError
        raise error_type(f"ONNX Runtime cannot load the model: {_runtime_message(error)}.") from error


def _load(model: bytes, folder: Path | None, backend: Backend, tuning: Tuning) -> Any:
    """Return an ``InferenceSession``. A model for measuring that fails to load is tried again without optimisation."""
    if backend.as_deployed:
        settings = _default_settings(folder, optimise=True)
        # DirectML does not load with memory patterns.
        settings.enable_mem_pattern = all(provider.kind != "dml" for provider in backend.providers)
        return _create(model, settings, backend)
    try:
        return _create(model, _measuring_settings(folder, tuning), backend)
    except ModelError as error:
        if not tuning.optimise:
            raise
        logger.debug("Loading again without optimisation: %s", error)
    return _create(model, _measuring_settings(folder, replace(tuning, optimise=False)), backend)


def _run_with_defaults(model: bytes, folder: Path | None, feed: Feed, optimise: bool) -> Outputs:
    """Load a model with the default options and run one feed. This runs in the child."""
    settings = _default_settings(folder, optimise)
    settings.add_session_config_entry(_SPINNING, "0")
    with _Runner(_create(model, settings, Backend())) as runner:
        return dict(runner.infer(feed, check_inputs=False))


class Session:
    """A loaded model. Its external weights are files under ``folder``, which ONNX Runtime maps into memory."""

    def __init__(self, model: bytes, folder: Path | None, backend: Backend, tuning: Tuning) -> None:
        self._runner = _Runner(_load(model, folder, backend, tuning))
        self._runner.activate()

    def run(self, feed: Feed) -> Outputs:
        return dict(self._runner.infer(feed, check_inputs=False))

    def interrupt(self) -> None:
        """End the runs that other threads have under way, so that Ctrl-C need not wait for them."""
        self._runner.run_options.terminate = True

    def close(self) -> None:
        self._runner.deactivate()


# The child takes a while to start, so all the load checks of this process share one.
_child = Child(warm_up=onnxruntime)


def start() -> None:
    """Start the child now, so that it imports ONNX Runtime while this process does other work."""
    _child.start()


def run_isolated(model: bytes, folder: Path | None, feed: Feed, optimise: bool) -> Outputs:
    """Load a model as an application would, and run one feed. A crash raises ``ModelError``."""
    try:
        return _child.call(_run_with_defaults, model, folder and folder.absolute(), feed, optimise)
    except ChildCrashError as crash:
        raise ModelError(f"ONNX Runtime crashes on the model, with exit code {crash.exit_code}.") from None


@cache
def _cast_session(source: int, target: int) -> Any:
    settings = onnxruntime().SessionOptions()
    settings.intra_op_num_threads = 1
    model = one_node_model("Cast", source, target, to=target)
    return onnxruntime().InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def cast(values: NDArray[Any], source: int, target: int) -> NDArray[Any]:
    """Cast the flat array ``values`` from the ONNX element type ``source`` to ``target``.

    ONNX Runtime converts between FP32 and FP16 with the processor's own instructions. NumPy gives the same bits, but
    on most processors takes over five times as long.
    """
    result: NDArray[Any] = _cast_session(source, target).run(None, {"x": values})[0]
    return result
