"""Loads ONNX Runtime and its execution providers, and says how to fix an installation in which they do not load.

When a provider's libraries are missing, ONNX Runtime only logs that and runs the model on the CPU. A result would then
claim to be verified on a GPU that never ran it. So ``select`` first loads a tiny model on each provider, and
``create_session`` checks that every session really has the providers that were asked for.

This module also looks up the type constraints of operators, because only ONNX Runtime knows its contrib operators.
"""

from __future__ import annotations

import ctypes
import io
import os
import platform
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Any

import onnx.defs
from onnx import helper

from autocast.arrays import FLOAT
from autocast.errors import ProviderError, brief
from autocast.log import warn
from autocast.parsing import Provider
from autocast.system import deferring_interrupts

_CPU_AND_GPU_WHEELS = ("onnxruntime", "onnxruntime-gpu")
_WHEELS = (*_CPU_AND_GPU_WHEELS, "onnxruntime-directml")
FATAL_ONLY = 4  # ONNX Runtime's highest log severity


@cache
def onnxruntime() -> Any:
    """Return the ``onnxruntime`` module, which is imported on first use."""
    # Official builds send telemetry unless this is set before they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        with deferring_interrupts():
            import onnxruntime as module

        module.InferenceSession  # noqa: B018  (uninstalling one of two clashing wheels leaves an empty package)
    except (ImportError, AttributeError) as error:
        advice = _reinstall_advice(_CPU_AND_GPU_WHEELS)
        raise ProviderError(f"ONNX Runtime does not import: {brief(error)}. {advice}") from error
    return module


def one_node_model(op: str, source: int, target: int, **attributes: Any) -> bytes:
    """Return a serialised model of one node, from a vector x of the type ``source`` to a vector y of ``target``."""
    x = helper.make_tensor_value_info("x", source, [None])
    y = helper.make_tensor_value_info("y", target, [None])
    node = helper.make_node(op, ["x"], ["y"], **attributes)
    graph = helper.make_graph([node], op, [x], [y])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    return model.SerializeToString()


def _reinstall_advice(wheels: tuple[str, ...]) -> str:
    return (
        f"Run 'pip uninstall -y {' '.join(wheels)}', then install one of them: "
        "onnxruntime-gpu for NVIDIA GPUs (it runs on the CPU too), else onnxruntime."
    )


def wheel_clash() -> str | None:
    """Return a warning if several ONNX Runtime wheels are installed. They all write to the same package folder."""
    installed = tuple(wheel for wheel in _WHEELS if any(metadata.distributions(name=wheel)))
    if len(installed) < 2:
        return None
    return f"{' and '.join(installed)} are both installed, and overwrite each other. {_reinstall_advice(installed)}"


# Execution providers

CPU = Provider("cpu")
_NAMES = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "trt": "TensorrtExecutionProvider",
    "dml": "DmlExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
}
_HAS_THE_GPU_WHEEL = sys.platform == "linux" and platform.machine() == "x86_64"  # the marker in pyproject.toml
INSTALL_CUDA = "installing the extra 'cuda' of onnx-autocast"
if not _HAS_THE_GPU_WHEEL:
    INSTALL_CUDA = "'pip uninstall -y onnxruntime' and then 'pip install onnxruntime-gpu[cuda,cudnn]'"
_FIXES = {
    "cpu": "Reinstall ONNX Runtime.",
    "cuda": "It needs an NVIDIA GPU with that number (see nvidia-smi), a driver for CUDA 13, and the "
    f"onnxruntime-gpu wheel with NVIDIA's libraries, which you get by {INSTALL_CUDA}.",
    "trt": "It needs an NVIDIA GPU, TensorRT 10's libraries on the library path, and the onnxruntime-gpu wheel "
    f"with NVIDIA's libraries, which you get by {INSTALL_CUDA}.",
    "dml": "It needs Windows, and an ONNX Runtime 1.30 or later that you build with DirectML: the published DirectML "
    "wheels are older. webgpu runs on the same GPUs, with the extra 'webgpu' of onnx-autocast.",
    "webgpu": "It needs the extra 'webgpu' of onnx-autocast, and a Vulkan, Metal or Direct3D 12 driver.",
}


@dataclass(frozen=True)
class Backend:
    """Providers that are known to load, in order of preference, and TensorRT plugin libraries."""

    providers: tuple[Provider, ...] = (CPU,)
    plugins: tuple[str, ...] = ()
    unoptimised: bool = False  # whether every node runs as written, so that equal graphs give equal bits
    as_deployed: bool = False  # whether its sessions have the default options that an application has
    tf32: bool = False  # off for the FP32 reference, where TF32's rounding would hide the error being measured

    def __str__(self) -> str:
        return ", ".join(map(str, self.providers))


def provider_options(provider: Provider, plugins: Sequence[str], tf32: bool = False) -> dict[str, str]:
    """Return the options that ONNX Runtime is given for this provider."""
    options = {}
    if provider.kind not in ("cpu", "webgpu"):
        options["device_id"] = str(provider.device)
    if provider.kind == "cuda" and not tf32:
        options["use_tf32"] = "0"
    if provider.kind == "trt" and plugins:
        options["trt_extra_plugin_lib_paths"] = ";".join(plugins)
    return options


@cache
def _webgpu_devices() -> list[Any]:
    import onnxruntime_ep_webgpu as plugin

    onnxruntime().register_execution_provider_library("autocast-webgpu", plugin.get_library_path())
    return [device for device in onnxruntime().get_ep_devices() if device.ep_name == _NAMES["webgpu"]]


def described(provider: Provider) -> dict[str, Any]:
    """Return, as JSON data, what another process needs to load the provider. A plugin provider has a ``library``."""
    library = None
    if provider.kind == "webgpu":
        import onnxruntime_ep_webgpu as plugin

        library = plugin.get_library_path()
    options = provider_options(provider, (), tf32=True)
    return {"name": _NAMES[provider.kind], "number": provider.device, "options": options, "library": library}


def create_session(model: bytes, settings: Any, backend: Backend) -> Any:
    """Return an ``InferenceSession`` on exactly these providers. Nodes that none of them supports run on the CPU."""
    by_name = []
    for provider in backend.providers:
        if provider.kind == "webgpu":  # a plugin provider is chosen by its device, and not by its name
            if provider.device >= len(_webgpu_devices()):
                raise ProviderError(f"The provider '{provider}' finds no device. {_FIXES['webgpu']}")
            settings.add_provider_for_devices([_webgpu_devices()[provider.device]], {})
        else:
            by_name.append((_NAMES[provider.kind], provider_options(provider, backend.plugins, backend.tf32)))
    providers = None if settings.has_providers() else by_name
    session = onnxruntime().InferenceSession(model, settings, providers=providers, enable_fallback=0)
    for provider in backend.providers:
        # Even with fallback disabled, ONNX Runtime drops a provider whose libraries are missing. Reported for 1.16:
        # https://github.com/microsoft/onnxruntime/issues/17801
        if _NAMES[provider.kind] not in session.get_providers():
            raise ProviderError(f"The provider '{provider}' did not load. {_FIXES[provider.kind]}")
    return session


def _try_loading(provider: Provider, plugins: tuple[str, ...]) -> str | None:
    """Load a tiny model on the provider. Return why that failed, or ``None`` if it worked."""
    ort = onnxruntime()
    if provider.kind != "webgpu" and _NAMES[provider.kind] not in ort.get_available_providers():
        return f"The provider '{provider}' is not in this build of ONNX Runtime. {_FIXES[provider.kind]}"
    ort.set_default_logger_severity(FATAL_ONLY)
    settings = ort.SessionOptions()
    settings.enable_mem_pattern = False  # DirectML does not load with it
    try:
        with redirect_stdout(io.StringIO()):
            if provider.kind in ("cuda", "trt"):
                ort.preload_dlls()
            model = one_node_model("Relu", FLOAT, FLOAT)
            create_session(model, settings, Backend((provider,), plugins))
    except ProviderError as error:
        return str(error)
    except Exception as error:  # ONNX Runtime's errors share no base class
        return f"The provider '{provider}' did not load: {brief(error)}. {_FIXES[provider.kind]}"
    return None


def load_plugins(paths: Sequence[str]) -> None:
    """Load TensorRT plugin libraries, and raise if one fails, because ONNX Runtime would only warn."""
    for path in paths:
        try:
            ctypes.CDLL(path)
        except OSError as error:
            raise ProviderError(f"--trt_plugins: {path} does not load: {brief(error)}.") from error


def plugin_paths(paths: Sequence[str]) -> tuple[str, ...]:
    """Return the absolute paths of the TensorRT plugin libraries, which must exist."""
    for path in paths:
        if not os.path.isfile(path):
            raise ProviderError(f"--trt_plugins: {path} does not exist. Give the path of a plugin library.")
    return tuple(map(os.path.abspath, paths))


def select(providers: Sequence[Provider], plugins: Sequence[str] = ()) -> Backend:
    """Return a backend of the providers that load. One that does not load is an error, unless the CPU is listed too."""
    libraries = plugin_paths(plugins)
    clash = wheel_clash()
    if clash:
        warn(clash)
    usable = []
    for provider in providers:
        failure = None if provider == CPU else _try_loading(provider, libraries)
        if failure is None:
            usable.append(provider)
        elif CPU in providers:
            warn(f"{failure} Going on without it, because cpu is listed too.")
        else:
            raise ProviderError(f"{failure} {clash or ''}".strip())
    if any(provider.kind == "trt" for provider in usable):
        load_plugins(libraries)
    return Backend(tuple(usable), libraries)


def visible_gpus() -> list[str]:
    """Return the NVIDIA GPUs that this process may use, as ``CUDA_VISIBLE_DEVICES`` would name them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return [device for device in listed.split(",") if device.strip() not in ("", "-1")]
    if shutil.which("nvidia-smi") is None:
        return []
    query = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return query.stdout.split() if query.returncode == 0 else []


# Operator signatures


@dataclass(frozen=True)
class Signature:
    """An operator's type constraints: the type variable, such as "T", of each operand, and the types that it allows."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: Mapping[str, frozenset[str]]
    standard: bool  # whether ONNX defines the operator, rather than ONNX Runtime

    def input(self, index: int) -> str:
        return _variable_at(self.inputs, index)

    def output(self, index: int) -> str:
        return _variable_at(self.outputs, index)

    def types(self, variable: str) -> frozenset[str]:
        """Return the types that a variable allows. A fixed type, such as ``tensor(int64)``, allows only itself."""
        return self.allowed.get(variable, frozenset([variable]))


def _variable_at(variables: tuple[str, ...], index: int) -> str:
    """Return the type variable of an operand. Operands past the last parameter are variadic, and share its variable."""
    if not variables:
        return ""
    return variables[min(index, len(variables) - 1)]


@cache
def _runtime_schemas() -> dict[tuple[str, str], list[Any]]:
    by_name = defaultdict(list)
    # ONNX Runtime 1.32 has no public way to list its own operators.
    for schema in onnxruntime().capi._pybind_state.get_all_operator_schema():
        by_name[schema.domain, schema.name].append(schema)
    return dict(by_name)


@cache
def signature(domain: str, op_type: str, opset: int) -> Signature | None:
    """Return the operator's signature, or ``None`` if neither ONNX nor ONNX Runtime knows it, as with a plugin."""
    schema: Any
    standard = onnx.defs.has(op_type, opset, domain)
    if standard:
        schema = onnx.defs.get_schema(op_type, opset, domain)
    else:
        versions = [each for each in _runtime_schemas().get((domain, op_type), ()) if each.since_version <= opset]
        schema = max(versions, key=lambda each: each.since_version, default=None)
    if schema is None:
        return None
    type_field = "type_str" if standard else "typeStr"  # the two libraries spell it differently
    inputs = tuple(getattr(parameter, type_field) for parameter in schema.inputs)
    outputs = tuple(getattr(parameter, type_field) for parameter in schema.outputs)
    allowed = {rule.type_param_str: frozenset(rule.allowed_type_strs) for rule in schema.type_constraints}
    return Signature(inputs, outputs, allowed, standard)
