"""Wraps every method that runs an ONNX Runtime session, and reports each call to a listener as NumPy arrays.

An application may pass NumPy arrays, ``OrtValue`` objects or an ``IOBinding`` of raw pointers on any device. A binding
cannot be asked for its inputs, so its methods are wrapped too, and ``_Bound`` mirrors what they were given. An error in
the recorder must never change what the application does: it costs that call's record, and prints one warning.
"""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from .index import session_digest

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "str"}
_WITH_DEVICE_MEMORY = {f"{name}ExecutionProvider" for name in ("CUDA", "Tensorrt", "ROCM", "Dml", "WebGpu")}


class Listener:
    """Receives the calls of all sessions."""

    def add(self, session: Any, feed: dict[str, Any], outputs: dict[str, Any]) -> None:
        """Take one call, with a copy of its feed and the very arrays that the application is about to receive."""

    def add_failure(self, session: Any, error: Exception) -> None:
        """Take a call that ONNX Runtime refused."""


class _Pointer(NamedTuple):
    """An input that was bound by its address, on any device."""

    device_type: str
    device_id: int
    element_type: Any
    shape: Any
    buffer_ptr: int


@dataclass
class _Bound:
    """Mirrors what an ``IOBinding`` holds. The methods have the names and the arguments of the binding's own."""

    inputs: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, None] = field(default_factory=dict)  # as an ordered set
    is_on_a_device: bool = False  # then an array is copied there as it is bound, and later changes are not seen

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.inputs[name] = np.array(arr_on_cpu) if self.is_on_a_device else arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.inputs[name] = ortvalue

    def bind_input(self, name: str, *positional: Any, **named: Any) -> None:
        self.inputs[name] = _Pointer(*positional, **named)

    def bind_output(self, name: str, *_: Any, **__: Any) -> None:
        self.outputs[name] = None

    bind_ortvalue_output = bind_output

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()


class Hooks:
    """Replaces methods in ONNX Runtime's session module until ``remove`` is called."""

    def __init__(self, module: ModuleType, listener: Listener) -> None:
        self._listener = listener
        self._originals: list[tuple[type, str, Any]] = []
        self._bound: weakref.WeakKeyDictionary[Any, _Bound] = weakref.WeakKeyDictionary()
        self._has_warned = False
        for name in ("run", "run_async", "run_with_ort_values", "run_with_iobinding", "run_with_ortvaluevector"):
            self._replace(module.Session, name, self._wrap_run)
        for name in (name for name in vars(_Bound) if name.startswith(("bind_", "clear_"))):
            self._replace(module.IOBinding, name, self._wrap_bind)
        self._replace(module.IOBinding, "__init__", self._wrap_binding_init)
        self._replace(module.InferenceSession, "__init__", self._wrap_session_init)

    def remove(self) -> None:
        for owner, name, method in self._originals:
            setattr(owner, name, method)

    def _replace(self, owner: type, name: str, wrap: Callable[[Any], Any]) -> None:
        method = getattr(owner, name, None)  # the application may have an older ONNX Runtime, which lacks some
        if method is not None:
            self._originals.append((owner, name, method))
            setattr(owner, name, functools.wraps(method)(wrap(method)))

    def _wrap_run(self, method: Any) -> Any:
        signature = inspect.signature(method)

        def run(session: Any, *positional: Any, **named: Any) -> Any:
            # The feed is copied first, because a bound output may share its buffer with an input.
            copy_error = None
            try:
                arguments = signature.bind(session, *positional, **named).arguments
                feed = copy_feed(session, self._given_inputs(arguments))
            except Exception as error:
                copy_error = error  # it is worth a warning only if ONNX Runtime accepts the call
            try:
                result = method(session, *positional, **named)
            except Exception as error:
                with suppress(Exception):
                    self._listener.add_failure(session, error)
                raise
            with self._warning_on_error():
                if copy_error is not None:
                    raise copy_error
                self._listener.add(session, feed, _as_arrays(self._outputs(session, arguments, result)))
            return result

        return run

    def _wrap_bind(self, method: Any) -> Any:
        def bind(binding: Any, *positional: Any, **named: Any) -> Any:
            result = method(binding, *positional, **named)
            with self._warning_on_error():
                getattr(self._bound.setdefault(binding, _Bound()), method.__name__)(*positional, **named)
            return result

        return bind

    def _wrap_binding_init(self, method: Any) -> Any:
        def create(binding: Any, session: Any) -> None:
            method(binding, session)
            with suppress(Exception):
                self._bound[binding] = _Bound(is_on_a_device=session.get_providers()[0] in _WITH_DEVICE_MEMORY)

        return create

    def _wrap_session_init(self, method: Any) -> Any:
        """Take the digest as the session is created, because its file may be replaced or removed before it runs."""

        def create(session: Any, *positional: Any, **named: Any) -> None:
            method(session, *positional, **named)
            with suppress(Exception):
                session_digest(session)

        return create

    def _given_inputs(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the inputs of a call by name, from the arguments of whichever of the run methods was called."""
        if "iobinding" in arguments:
            return self._bound.get(arguments["iobinding"], _Bound()).inputs
        if "feeds" in arguments:
            return {name: arguments["feeds"][place] for place, name in enumerate(arguments["feed_names"])}
        return dict(arguments["input_feed"] if "input_feed" in arguments else arguments["input_dict_ort_values"])

    def _outputs(self, session: Any, arguments: dict[str, Any], result: Any) -> dict[str, Any]:
        """Return the call's outputs by name. A method that returns none, such as ``run_async``, gives none."""
        if "iobinding" in arguments:
            binding = arguments["iobinding"]
            return dict(zip(self._bound.get(binding, _Bound()).outputs, binding.get_outputs()))
        names = arguments.get("output_names") or [value.name for value in session.get_outputs()]
        return dict(zip(names, result or ()))

    @contextmanager
    def _warning_on_error(self) -> Iterator[None]:
        """Keep any error of the recorder from reaching the application, and print the first one."""
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                print(f"warning: autocast could not record a call: {error}", file=sys.stderr)


def copy_feed(session: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the given inputs as NumPy arrays, in the element types that the session takes."""
    declared = {value.name: value.type for value in (*session.get_inputs(), *session.get_overridable_initializers())}
    for value in session.get_inputs():
        if value.name not in given and not value.type.startswith("optional"):
            raise ValueError(f"'{value.name}' was bound before the recording began")
    feed: dict[str, Any] = {}
    for name, value in given.items():
        if value is None:
            continue
        if "seq(" in declared[name]:
            feed[name] = [_copy(session, member, declared[name]) for member in value]
        else:
            feed[name] = _copy(session, value, declared[name])
    return feed


def _copy(session: Any, value: Any, declared_type: str) -> Any:
    element = declared_type.rpartition("(")[2].rstrip(")")
    if isinstance(value, _Pointer):
        value = _read_pointer(session, value)
    elif not isinstance(value, np.ndarray) and hasattr(value, "numpy"):
        value = value.numpy()
    return np.array(value, _NUMPY_NAMES.get(element, element), order="C")


def _read_pointer(session: Any, pointer: _Pointer) -> Any:
    """Copy a buffer from any device by binding it as an output, which ONNX Runtime copies even before a run."""
    if 0 in pointer.shape:
        return np.empty(tuple(pointer.shape))
    types = {value.name: value.type for value in session.get_outputs()}
    name = next(name for name in types if types[name].startswith("tensor") and "string" not in types[name])
    binding = session.io_binding()
    binding.bind_output(name, *pointer)
    return binding.copy_outputs_to_cpu()[0]


def _as_arrays(values: dict[str, Any]) -> dict[str, Any]:
    """Return the outputs with each ``OrtValue`` as a NumPy array, leaving out those that NumPy cannot hold."""
    outputs = {}
    for name, value in values.items():
        if isinstance(value, (np.ndarray, list)):
            outputs[name] = value
        else:
            with suppress(Exception):  # ONNX Runtime's errors share no base class
                outputs[name] = value.numpy()
    return outputs


def float_arrays(values: dict[str, Any]) -> dict[str, Any]:
    """Return those of the values that are float tensors."""
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray) and value.dtype.kind == "f"}
