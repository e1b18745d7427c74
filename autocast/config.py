"""Declares everything that a user can ask of a conversion, and checks it before any work starts.

An option reaches autocast in four ways: as a command-line flag, a Python keyword, a key of a job file, or a key of a
saved plan. Each option is declared once, as a field of ``Options``::

    opset: int | None = _result(Kind(parsing.opset, "N", int), "raise the opset to at least this", _BINDING)

``cli.py`` builds its flags and ``--help`` from these declarations, ``apps/jobs.py`` its keys, and ``plan.py`` the list
of options that a plan stores. All four ways end in ``Options.of``, which runs each value through its check from
``parsing.py``. The code below that point can trust the values.

This module imports nothing heavy, so that ``--help`` stays fast.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, StrEnum, auto
from functools import partial
from typing import Any, Protocol

from autocast import parsing
from autocast.arrays import FORMATS, Format
from autocast.errors import UsageError, suggestion
from autocast.log import LEVELS
from autocast.parsing import Provider

CONVERT, COMPARE, CALIBRATE, BATCH = "convert", "compare", "calibrate", "batch"
RECORD, EMULATE = "record", "emulate"
_JUDGING = (CONVERT, COMPARE)  # the commands that verify a 16-bit model
_RUNNING = (CONVERT, COMPARE, CALIBRATE)  # the commands that run the FP32 model on data
_DISTRIBUTED = (CALIBRATE, BATCH)  # the commands whose work can be shared between machines

FUSERS = ("onnxscript", "onnxruntime")  # the libraries behind --fuse

MetricFunction = Callable[[dict[str, Any], dict[str, Any], dict[str, Any]], float]


class NodeRule(Protocol):
    def check(self, node: Any) -> bool:
        """Return whether this ``onnx.NodeProto`` must stay in FP32."""


class Section(StrEnum):
    """The sections of ``--help``."""

    FILES = "files"
    RESULT = "the result"
    ACCURACY = "accuracy"
    NODES = "choosing nodes"
    DEVICES = "devices"
    DATA = "text, audio, images and state"
    RANDOM = "random inputs, without calibration data"
    WORKERS = "sharing the work"
    OTHER = "other"


class InPlan(Enum):
    """What a saved plan does with an option."""

    IGNORED = auto()
    BINDING = auto()  # the rewrite reads the option, so the plan stores it, and a flag may not contradict it
    DEFAULT = auto()  # the plan stores the option, and a flag overrides it
    REPLACED = auto()  # the option only chooses FP32 nodes, which the plan lists, so a flag beside a plan is refused


@dataclass(frozen=True)
class Kind:
    """The kind of value that an argument takes: how it is checked, and how the command line writes it."""

    check: Callable[[Any, str], Any]  # takes the value and the flag's name, and returns the value in its stored form
    metavar: str | None = None  # None for a switch
    type: Callable[[str], Any] = str  # as in argparse
    nargs: str | None = None  # as in argparse. A flag with several values may also be repeated
    repeats: bool = False  # whether a flag with one value may be repeated
    default: Any = None
    is_path: bool = False  # a job file resolves paths against its own folder


@dataclass(frozen=True)
class Declaration:
    """One argument of the commands."""

    section: Section
    kind: Kind
    help: str
    in_plan: InPlan = InPlan.IGNORED
    short: str | None = None
    commands: tuple[str, ...] = (CONVERT,)  # those that take it as a flag; none if only Python can give it


def _option(section: Section, kind: Kind, *details: Any, **named_details: Any) -> Any:
    """Return a field of ``Options`` that carries its ``Declaration``, whose arguments these are."""
    declaration = Declaration(section, kind, *details, **named_details)
    return field(default_factory=lambda: kind.default, metadata={"declaration": declaration})


_BINDING, _DEFAULT = InPlan.BINDING, InPlan.DEFAULT

_SWITCH = Kind(parsing.switch, default=False)
_COUNT = Kind(parsing.count, "N", int)
_LIMIT = Kind(parsing.limit, "N", float)
_POSITIVE = Kind(parsing.positive, "X", float)
_ELEMENT_LIMITS = Kind(parsing.element_limits, "X", repeats=True)
_PATTERNS = Kind(parsing.patterns, "REGEX", nargs="*", default=())
_OP_TYPES = Kind(parsing.texts, "OP", nargs="*", default=())
_SHAPES = Kind(parsing.shapes, "SHAPE", nargs="+", default=())

# One declarer for each section of --help, with the settings that most options of that section share.
_result = partial(_option, Section.RESULT)
_nodes = partial(_option, Section.NODES, in_plan=InPlan.REPLACED)
_accuracy = partial(_option, Section.ACCURACY, commands=_JUDGING)
_devices = partial(_option, Section.DEVICES)
_data = partial(_option, Section.DATA, commands=_RUNNING)
_random = partial(_option, Section.RANDOM, commands=_RUNNING)


@dataclass(frozen=True)
class Options:
    """The options of one command, named as the flags are. Build them with ``Options.of``, which checks the values."""

    low_precision_type: str = _result(
        Kind(parsing.format_name, "TYPE", default="fp16"), "fp16 (the default) or bf16", _BINDING, short="-t"
    )
    keep_io_types: bool = _result(_SWITCH, "leave the model's inputs and outputs in FP32", _BINDING)
    force_io_types: bool = _result(_SWITCH, "make the float inputs and outputs 16-bit, or exit with code 3")
    target: str = _result(
        Kind(parsing.text, "NAME", default="any"),
        "the runtime that will run the result: tensorrt, cuda, webgpu, or any (the default: tensorrt and cuda); "
        "cpu only stores the weights in 16 bits",
        _BINDING,
        commands=(*_JUDGING, EMULATE),
    )
    gpu: str | None = _result(
        Kind(parsing.gpu, "NAME"),
        "the GPU that will run the result: t4, l4, a100, h100, rtx3060, rtx3090 or rtx4090 (the default)",
        _DEFAULT,
        commands=(*_JUDGING, EMULATE),
    )
    batch_size: int | None = _result(
        Kind(parsing.batch_size, "N", int),
        "the batch size that you will run, if the model leaves it free",
        _DEFAULT,
        commands=_JUDGING,
    )
    fuse: bool = _result(
        _SWITCH,
        "also fuse attention and the like into ONNX Runtime's own operators (--target cuda or webgpu)",
        _BINDING,
    )
    min_speedup: float | None = _result(
        _POSITIVE, "exit with code 4 if the estimated speed-up is below X on any of the target's runtimes"
    )
    opset: int | None = _result(Kind(parsing.opset, "N", int), "raise the opset to at least this", _BINDING)
    external_data: bool = _result(_SWITCH, "write the weights to OUTPUT.data, as is always done above 2 GB", _DEFAULT)
    init_conversion_max_bytes: int | None = _result(
        _LIMIT, "store larger weights in FP32, and cast them at run time", _BINDING
    )
    trt_plugins_precision: tuple[str, ...] = _devices(
        Kind(parsing.plugin_types, "TYPES", nargs="*", default=()),
        "a plugin's types: Op:fp16 or Op:[fp16,fp32]:[fp16]",
        _BINDING,
    )
    tensor_block_dict: Mapping[str, Mapping[str, tuple[int, ...]]] = _result(
        Kind(parsing.blocked_tensors, default={}), "the operands that stay in FP32, by operator", _BINDING, commands=()
    )

    nodes_to_exclude: tuple[str, ...] = _nodes(
        _PATTERNS, "keep in FP32 the nodes whose names start with a match", short="-ne"
    )
    nodes_to_include: tuple[str, ...] = _nodes(
        _PATTERNS, "force these nodes to 16 bits, even if they are excluded", short="-ni"
    )
    op_types_to_exclude: tuple[str, ...] = _nodes(_OP_TYPES, "keep these operator types in FP32", short="-ope")
    op_types_to_include: tuple[str, ...] = _nodes(_OP_TYPES, "force these operator types to 16 bits", short="-opi")
    custom_rule: NodeRule | None = _nodes(Kind(parsing.node_rule), "keep in FP32 the nodes that it picks", commands=())
    data_max: float | None = _nodes(
        _POSITIVE, "keep a node in FP32 above this activation (default: from the format; inf: never)"
    )
    init_max: float | None = _nodes(_POSITIVE, "the same for weights (default: the format's largest value)")
    max_depth_of_reduction: int | None = _nodes(_LIMIT, "keep a node in FP32 if it sums more terms")

    no_rescale: bool = _accuracy(
        _SWITCH,
        "leave the weights unscaled and unfolded, so that you can refit them",
        InPlan.REPLACED,
        commands=(CONVERT,),
    )
    tolerance: parsing.Limits | None = _accuracy(
        Kind(parsing.tolerances, "ERROR", repeats=True),
        "the error to stay within (default: 0.01 for fp16, 0.05 for bf16); repeat as NAME:ERROR for one output",
        _DEFAULT,
    )
    atol: parsing.Limits | None = _accuracy(
        _ELEMENT_LIMITS, "also check each element, as Polygraphy does: [NAME:]X", _DEFAULT
    )
    rtol: parsing.Limits | None = _accuracy(_ELEMENT_LIMITS, "the relative limit of that check: [NAME:]X", _DEFAULT)
    metric: MetricFunction | str | None = _accuracy(
        Kind(parsing.metric, "NAME", is_path=True),
        "the error to judge by: top1, cosine, ranking, log_mel, or your own script.py:function(expected, actual, feed)",
    )
    verify_samples: int | None = _accuracy(
        _COUNT, "verify on at most this many feeds (default: as many as is cheap; 0 skips verification)"
    )
    verify_on: str | None = _accuracy(
        Kind(parsing.provider, "PROVIDER"),
        "verify on a real device, not by emulation: cuda[:N], trt[:N], dml[:N] or webgpu",
    )

    providers: tuple[str, ...] = _devices(
        Kind(parsing.providers, "PROVIDER", nargs="+", default=("cpu",)),
        "where the FP32 model runs: cpu (the default), cuda[:N], trt, dml[:N], webgpu",
        commands=_RUNNING,
    )
    trt_plugins: tuple[str, ...] = _devices(
        Kind(parsing.texts, "LIBRARY", nargs="*", default=(), is_path=True),
        "TensorRT plugin libraries",
        commands=_RUNNING,
    )
    check_build: bool = _devices(_SWITCH, "build the result with TensorRT; this needs no GPU")
    profile_shapes: tuple[str, ...] = _devices(
        _SHAPES, "shapes that the TensorRT profile must also cover: name:[1,512]"
    )

    preprocess: str | None = _data(
        Kind(parsing.preprocess, "HOW", is_path=True),
        "the folder of the model's processor or tokenizer; or imagenet, yolo, raw",
    )
    steps: int | None = _data(_COUNT, "continue each prompt for this many tokens (default: 8)")
    state: tuple[str, ...] = _data(
        Kind(parsing.states, "OUTPUT:INPUT", nargs="+", default=()),
        "an output that is fed back as an input, if autocast misses the pair",
    )

    input_shapes: tuple[str, ...] = _random(
        _SHAPES, "shapes of random inputs, images and first states: name:[1,3,224,224]"
    )
    val_range: tuple[str, ...] = _random(
        Kind(parsing.ranges, "RANGE", nargs="+", default=()),
        "ranges of random inputs: name:[0,100], or [0,1] as the default",
    )
    seed: int = _random(
        Kind(parsing.count, "N", int, default=0), "the seed of random inputs and random operators (default: 0)"
    )

    given: frozenset[str] = field(default=frozenset(), compare=False)  # the names of the options that the user set

    @staticmethod
    def of(**given: Any) -> Options:
        """Check a user's values and return them as options. ``None`` means the default."""
        checked = {}
        for name, value in given.items():
            if name not in DECLARATIONS:
                raise UsageError(f"The option '{name}' is unknown.{suggestion(name, DECLARATIONS)}")
            declaration = DECLARATIONS[name]
            if value is not None:
                value = declaration.kind.check(value, f"--{name}" if declaration.commands else name)
            if value is not None:
                checked[name] = value
        # Python callers and argparse leave out a switch by passing False, and a list by passing an empty one.
        named = frozenset(name for name, value in checked.items() if value is not False and value not in ((), {}))
        options = Options(**checked, given=named)
        options._refuse_contradictions()
        return options

    @staticmethod
    def among(arguments: Mapping[str, Any]) -> Options:
        """Return the options among a function's or a job's arguments, and ignore the other arguments."""
        return Options.of(**{name: value for name, value in arguments.items() if name in DECLARATIONS})

    @property
    def precision(self) -> Format:
        return FORMATS[self.low_precision_type]

    @property
    def reference_providers(self) -> tuple[Provider, ...]:
        """The execution providers that run FP32 models. Plugins need TensorRT, which then comes first."""
        names = ("trt", *self.providers) if self.trt_plugins else self.providers
        return tuple(dict.fromkeys(parsing.parse_provider(name, "--providers") for name in names))

    @property
    def device(self) -> Provider | None:
        """The execution provider that runs 16-bit models, or ``None`` to emulate them.

        The CPU provider runs most FP16 nodes in FP32, which hides their rounding, so asking for it means emulation.
        """
        provider = parsing.parse_provider(self.verify_on or "cpu", "--verify_on")
        return None if provider.kind == "cpu" else provider

    @property
    def needs_gpu(self) -> bool:
        """Whether the work fails without an NVIDIA GPU."""
        required = {provider.kind for provider in self.reference_providers}
        if "cpu" in required:  # then the other providers are optional
            required = set()
        if self.device is not None:
            required.add(self.device.kind)
        return "cuda" in required or "trt" in required

    @property
    def forces_nodes_low(self) -> bool:
        """Whether the user forces any node or tensor to 16 bits, whatever the rules say."""
        includes = self.nodes_to_include or self.op_types_to_include
        return bool(includes or self.trt_plugins_precision or self.force_io_types)

    @property
    def has_own_criteria(self) -> bool:
        """Whether this call asks for an accuracy. A tolerance that is only inherited from a plan does not count."""
        return not self.given.isdisjoint({"tolerance", "atol", "rtol", "metric"})

    def to_dict(self) -> dict[str, Any]:
        """Return the options for a report, with the user's Python objects replaced by their names."""
        values = {name: getattr(self, name) for name in DECLARATIONS}
        if self.custom_rule is not None:
            values["custom_rule"] = type(self.custom_rule).__name__
        if callable(self.metric):
            values["metric"] = getattr(self.metric, "__name__", type(self.metric).__name__)
        return values

    def _refuse_contradictions(self) -> None:
        if self.force_io_types and self.keep_io_types:
            raise UsageError("--force_io_types and --keep_io_types contradict each other. Give one of them.")
        if self.metric is not None and isinstance(self.tolerance, Mapping):
            raise UsageError(
                "A metric gives one error for all outputs, so --tolerance cannot name an output beside it."
            )
        for op, types in parsing.parse_plugin_types(self.trt_plugins_precision).items():
            for name in (*types.inputs, *types.outputs):
                if name in FORMATS and name != self.low_precision_type:
                    raise UsageError(
                        f"--trt_plugins_precision: '{op}' asks for {name}, but --low_precision_type is "
                        f"{self.low_precision_type}. Use one 16-bit type."
                    )


DECLARATIONS: dict[str, Declaration] = {
    each.name: each.metadata["declaration"] for each in fields(Options) if each.metadata
}

_PATH = Kind(parsing.text, "FILE", is_path=True)
_file = partial(Declaration, Section.FILES)
_workers = partial(Declaration, Section.WORKERS, commands=_DISTRIBUTED)
_MODELOPT_SWITCH = Declaration(Section.OTHER, _SWITCH, "accepted for compatibility with ModelOpt, and not needed")

# Every flag of the command line. Besides the options, these are the files and the settings of where the work runs.
FLAGS = {
    "onnx_path": _file(
        Kind(parsing.text, "MODEL", is_path=True),
        "the FP32 model, or the folder of an export",
        commands=(CONVERT, CALIBRATE),
    ),
    "calibration_data": _file(
        Kind(parsing.texts, "DATA", nargs="+", is_path=True),
        ".npz, .npy, .safetensors, Polygraphy .json, .txt, .jsonl, audio, images, recordings, folders, globs or "
        "script.py[:function] (default: random inputs)",
        short="-d",
        commands=_RUNNING,
    ),
    "output_path": _file(
        Kind(parsing.text, "PATH", is_path=True),
        "where to write (default: NAME.fp16.onnx or NAME.bf16.onnx beside the model)",
        commands=(CONVERT, CALIBRATE, RECORD, EMULATE),
    ),
    "report": _file(
        Kind(parsing.texts, "FILE", repeats=True, is_path=True),
        "write a .json, .html or .md report; repeat it for several",
        commands=(*_JUDGING, BATCH),
    ),
    "save_plan": _file(_PATH, "write the plan here"),
    "plan": _file(_PATH, "replay this plan"),
    "statistics": _file(
        Kind(parsing.texts, "FILE", nargs="+", is_path=True),
        "use these files from 'autocast calibrate', and skip calibration",
    ),
    "shard": _workers(Kind(parsing.text, "I/N"), "take every N-th feed or job, from the I-th (counted from 0)"),
    "workers": _workers(_COUNT, "start this many local Dask workers, one for each GPU"),
    "scheduler": _workers(Kind(parsing.text, "ADDRESS"), "use the workers of this Dask scheduler"),
    "log_level": Declaration(
        Section.OTHER,
        Kind(parsing.log_level, "LEVEL"),
        f"{', '.join(LEVELS)} (default: INFO)",
        commands=(*_RUNNING, RECORD, EMULATE, BATCH),
    ),
    "calibrate_per_node": _MODELOPT_SWITCH,
    "use_standalone_type_inference": _MODELOPT_SWITCH,
    **{name: declaration for name, declaration in DECLARATIONS.items() if declaration.commands},
}


def flags_of(command: str) -> list[str]:
    return [name for name, flag in FLAGS.items() if command in flag.commands]


def option_names(*roles: InPlan) -> list[str]:
    """Return the names of the options that play one of these roles in a plan."""
    return [name for name, declaration in DECLARATIONS.items() if declaration.in_plan in roles]
