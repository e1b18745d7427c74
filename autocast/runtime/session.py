"""Runs a model through Polygraphy's runner, on a session that is built here."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from polygraphy.backend.onnxrt import OnnxrtRunner

from autocast.errors import AutocastError, ModelError, NoKernelError, RunError, brief
from autocast.log import logger
from autocast.runtime.library import FATAL_ONLY, onnxruntime
from autocast.runtime.providers import Backend, create_session

_NO_KERNEL = re.compile(r"NOT_IMPLEMENTED|not a registered function/op|No Op registered|Provider type for")
# The optimiser's time grows faster than the graph, and beyond this it costs more than it saves.
MAX_NODES_TO_OPTIMISE = 10_000


class _Runner(OnnxrtRunner):  # type: ignore[misc]
    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        # The base class takes no sequences, and imports PyTorch wherever that is installed.
        names = [output.name for output in self.sess.get_outputs()]
        return dict(zip(names, self.sess.run(None, feed_dict), strict=True))


def _settings(folder: Path | None, optimise: bool, prepack: bool) -> Any:
    ort = onnxruntime()
    settings = ort.SessionOptions()
    settings.log_severity_level = FATAL_ONLY
    # In this order a probe runs right after its tensor is made, which can then be freed.
    settings.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    if not optimise:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Integer kernels would stand in for the float arithmetic of Q/DQ groups, which is what is measured.
    settings.add_session_config_entry("session.disable_quant_qdq", "1")
    settings.add_session_config_entry("session.disable_prepacking", "0" if prepack else "1")
    if folder is not None:
        settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return settings


def _runtime_message(error: Exception) -> str:
    """ONNX Runtime's message, without the C++ file and function names."""
    text = re.sub(r"/onnxruntime_src/\S+:\d+ (?:.*?\)(?: const)? (?:\[with .*?\] )?)?", "", str(error))
    return brief(Exception(re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)))


class Session:
    """A loaded model. Its external weights lie under ``folder``, and are mapped rather than copied."""

    def __init__(self, model: bytes, folder: Path | None, backend: Backend, *, optimise: bool, prepack: bool) -> None:
        for optimised in (True, False) if optimise else (False,):
            try:
                session = create_session(model, _settings(folder, optimised, prepack), backend)
                break
            except (AutocastError, MemoryError):
                raise
            except Exception as error:  # ONNX Runtime's errors share no base class
                if not optimised:
                    kind = NoKernelError if _NO_KERNEL.search(str(error)) else ModelError
                    raise kind(f"ONNX Runtime cannot load the model: {_runtime_message(error)}.") from error
                logger.debug("Loading again without optimisation: %s", error)
        self._runner = _Runner(session)
        self._runner.activate()

    def run(self, feed: dict[str, Any]) -> dict[str, Any]:
        try:
            outputs: dict[str, Any] = self._runner.infer(feed, check_inputs=False)
        except Exception as error:
            raise RunError(_runtime_message(error)) from error
        return outputs

    def close(self) -> None:
        self._runner.deactivate()
