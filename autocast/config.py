"""Everything that a user can ask of a conversion, checked once and before any work.

Each option is declared here, once. Its flag, its help, its job key and its plan key derive from the declaration.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, StrEnum, auto
from typing import Any, Protocol

from autocast import parsing
from autocast.arrays import FORMATS, Format
from autocast.errors import UsageError, suggestion
from autocast.parsing import Provider

# How an option is declared: its check, its flag and its role in a plan.

CONVERT, COMPARE, CALIBRATE, BATCH = "convert", "compare", "calibrate", "batch"
RECORD, EMULATE = "record", "emulate"


class HelpSection(StrEnum):
    """The sections of ``--help``."""

    FILES = "files"
    RESULT = "the result"
    ACCURACY = "accuracy"
    NODES = "choosing nodes"
    DEVICES = "devices"
    DATA = "images and state"
    RANDOM = "random inputs, without calibration data"
    WORKERS = "sharing the work"
    OTHER = "other"


class InPlan(Enum):
    """What a plan does with an option."""

    IGNORED = auto()
    BINDING = auto()  # the rewrite reads it, so the plan stores it, and a flag may not contradict it
    DEFAULT = auto()  # the plan stores it, and a flag overrides it
    SETTLED = auto()  # its whole effect is the plan's list of FP32 nodes, so a flag beside a plan is refused


@dataclass(frozen=True)
class Flag:
    """How an argument is written on the command line."""

    group: HelpSection
    help: str
    metavar: str | None = None  # None for a switch
    short: str | None = None
    type: Callable[[str], Any] = str
    nargs: str | None = None  # as in argparse. A flag with several values may also be repeated
    repeats: bool = False  # whether a flag with one value may be repeated
    commands: tuple[str, ...] = (CONVERT,)


@dataclass(frozen=True)
class Declaration:
    check: Callable[[Any, str], Any]
    flag: Flag | None  # None for an option that only Python can give
    in_plan: InPlan
    holds_paths: bool  # a job file resolves them against its own folder


def option(
    default: Any,
    check: Callable[[Any, str], Any],
    flag: Flag | None,
    in_plan: InPlan = InPlan.IGNORED,
    holds_paths: bool = False,
) -> Any:
    declaration = Declaration(check, flag, in_plan, holds_paths)
    return field(default_factory=lambda: default, metadata={"declaration": declaration})


# Everything that a user can ask of a conversion, checked once and before any work.


class NodeRule(Protocol):
    def check(self, node: Any) -> bool:
        """Whether this ``onnx.NodeProto`` must stay in FP32."""


MetricFunction = Callable[[dict[str, Any], dict[str, Any], dict[str, Any]], float]


FUSERS = ("onnxscript", "onnxruntime")  # the libraries behind --fuse


_JUDGING = (CONVERT, COMPARE)
_RUNNING = (CONVERT, COMPARE, CALIBRATE)


@dataclass(frozen=True)
class Options:
    """Fields are named as the flags are. Build one with ``Options.of``, which checks its values."""

    low_precision_type: str = option(
        "fp16",
        parsing.format_name,
        Flag(HelpSection.RESULT, "fp16 (the default) or bf16", "TYPE", "-t"),
        InPlan.BINDING,
    )
    keep_io_types: bool = option(
        False, parsing.switch, Flag(HelpSection.RESULT, "leave the model's inputs and outputs in FP32"), InPlan.BINDING
    )
    force_io_types: bool = option(
        False, parsing.switch, Flag(HelpSection.RESULT, "make the float inputs and outputs 16-bit, or exit with code 3")
    )
    target: str = option(
        "any",
        parsing.text,
        Flag(
            HelpSection.RESULT,
            "whose kernels and arithmetic count: any (the default: cuda and tensorrt), cuda, tensorrt or webgpu",
            "NAME",
            commands=(*_JUDGING, EMULATE),
        ),
        InPlan.BINDING,
    )
    gpu: str | None = option(
        None,
        parsing.gpu,
        Flag(
            HelpSection.RESULT,
            "whose rates and arithmetic count: t4, l4, a100, h100, rtx3060, rtx3090 or rtx4090 (the default)",
            "NAME",
            commands=(*_JUDGING, EMULATE),
        ),
        InPlan.DEFAULT,
    )
    batch_size: int | None = option(
        None,
        parsing.batch_size,
        Flag(
            HelpSection.RESULT,
            "the size of a free batch axis in use, for the prices, the estimate and --optShapes",
            "N",
            type=int,
            commands=_JUDGING,
        ),
        InPlan.DEFAULT,
    )
    fuse: bool = option(
        False,
        parsing.switch,
        Flag(
            HelpSection.RESULT,
            "also fuse attention and the like into ONNX Runtime's own operators (--target cuda or webgpu)",
        ),
        InPlan.BINDING,
    )
    min_speedup: float | None = option(
        None,
        parsing.positive,
        Flag(
            HelpSection.RESULT,
            "exit with code 4 if any of the target's runtimes gains less, by the estimate",
            "X",
            type=float,
        ),
    )
    opset: int | None = option(
        None, parsing.opset, Flag(HelpSection.RESULT, "raise the opset to at least this", "N", type=int), InPlan.BINDING
    )
    external_data: bool = option(
        False,
        parsing.switch,
        Flag(HelpSection.RESULT, "write the weights to OUTPUT.data, as is always done above 2 GB"),
        InPlan.DEFAULT,
    )
    init_conversion_max_bytes: int | None = option(
        None,
        parsing.limit,
        Flag(HelpSection.RESULT, "store larger weights in FP32, and cast them at run time", "N", type=float),
        InPlan.BINDING,
    )
    trt_plugins_precision: tuple[str, ...] = option(
        (),
        parsing.plugin_types,
        Flag(HelpSection.DEVICES, "a plugin's types: Op:fp16 or Op:[fp16,fp32]:[fp16]", "TYPES", nargs="*"),
        InPlan.BINDING,
    )
    tensor_block_dict: Mapping[str, Mapping[str, tuple[int, ...]]] = option(
        {}, parsing.blocked_tensors, None, InPlan.BINDING
    )

    nodes_to_exclude: tuple[str, ...] = option(
        (),
        parsing.patterns,
        Flag(HelpSection.NODES, "keep in FP32 the nodes whose names start with a match", "REGEX", "-ne", nargs="*"),
        InPlan.SETTLED,
    )
    nodes_to_include: tuple[str, ...] = option(
        (),
        parsing.patterns,
        Flag(HelpSection.NODES, "force these nodes to 16 bits; include beats exclude", "REGEX", "-ni", nargs="*"),
        InPlan.SETTLED,
    )
    op_types_to_exclude: tuple[str, ...] = option(
        (),
        parsing.texts,
        Flag(HelpSection.NODES, "keep these operator types in FP32", "OP", "-ope", nargs="*"),
        InPlan.SETTLED,
    )
    op_types_to_include: tuple[str, ...] = option(
        (),
        parsing.texts,
        Flag(HelpSection.NODES, "force these operator types to 16 bits", "OP", "-opi", nargs="*"),
        InPlan.SETTLED,
    )
    custom_rule: NodeRule | None = option(None, parsing.node_rule, None, InPlan.SETTLED)
    data_max: float | None = option(
        None,
        parsing.positive,
        Flag(
            HelpSection.NODES,
            "keep a node in FP32 above this activation (default: from the format; inf: never)",
            "X",
            type=float,
        ),
        InPlan.SETTLED,
    )
    init_max: float | None = option(
        None,
        parsing.positive,
        Flag(HelpSection.NODES, "the same for weights (default: the format's largest value)", "X", type=float),
        InPlan.SETTLED,
    )
    max_depth_of_reduction: int | None = option(
        None,
        parsing.limit,
        Flag(HelpSection.NODES, "keep a node in FP32 if it sums more terms", "N", type=float),
        InPlan.SETTLED,
    )
    no_rescale: bool = option(
        False,
        parsing.switch,
        Flag(HelpSection.ACCURACY, "never scale or fold weights, as for refitting"),
        InPlan.SETTLED,
    )

    tolerance: parsing.Limits | None = option(
        None,
        parsing.tolerances,
        Flag(
            HelpSection.ACCURACY,
            "the error to stay within (default: 0.01 for fp16, 0.05 for bf16); repeat as NAME:ERROR for one output",
            "ERROR",
            repeats=True,
            commands=_JUDGING,
        ),
        InPlan.DEFAULT,
    )
    atol: parsing.Limits | None = option(
        None,
        parsing.element_limits,
        Flag(
            HelpSection.ACCURACY,
            "also check each element, as Polygraphy does: [NAME:]X",
            "X",
            repeats=True,
            commands=_JUDGING,
        ),
        InPlan.DEFAULT,
    )
    rtol: parsing.Limits | None = option(
        None,
        parsing.element_limits,
        Flag(HelpSection.ACCURACY, "the relative limit of that check: [NAME:]X", "X", repeats=True, commands=_JUDGING),
        InPlan.DEFAULT,
    )
    metric: MetricFunction | str | None = option(
        None,
        parsing.metric,
        Flag(
            HelpSection.ACCURACY,
            "your own error, as script.py:function. It is called as function(expected, actual, feed)",
            "SCRIPT",
            commands=_JUDGING,
        ),
        holds_paths=True,
    )
    verify_samples: int | None = option(
        None,
        parsing.count,
        Flag(
            HelpSection.ACCURACY,
            "verify on at most this many feeds (default: what a budget of work allows; 0 skips it)",
            "N",
            type=int,
            commands=_JUDGING,
        ),
    )
    verify_on: str | None = option(
        None,
        parsing.provider,
        Flag(
            HelpSection.ACCURACY,
            "verify on a real device, not by emulation: cuda[:N], trt[:N], dml[:N] or webgpu",
            "PROVIDER",
            commands=_JUDGING,
        ),
    )
    providers: tuple[str, ...] = option(
        ("cpu",),
        parsing.providers,
        Flag(
            HelpSection.DEVICES,
            "where the FP32 model runs: cpu (the default), cuda[:N], trt, dml[:N], webgpu",
            "PROVIDER",
            nargs="+",
            commands=_RUNNING,
        ),
    )
    trt_plugins: tuple[str, ...] = option(
        (),
        parsing.texts,
        Flag(HelpSection.DEVICES, "TensorRT plugin libraries", "LIBRARY", nargs="*", commands=_RUNNING),
        holds_paths=True,
    )

    check_build: bool = option(
        False, parsing.switch, Flag(HelpSection.DEVICES, "build the result with TensorRT; this needs no GPU")
    )
    profile_shapes: tuple[str, ...] = option(
        (),
        parsing.shapes,
        Flag(HelpSection.DEVICES, "shapes that the TensorRT profile must also cover: name:[1,512]", "SHAPE", nargs="+"),
    )

    preprocess: str | None = option(
        None,
        parsing.preprocess,
        Flag(
            HelpSection.DATA, "take images: imagenet, yolo, raw or a preprocessor_config.json", "HOW", commands=_RUNNING
        ),
        holds_paths=True,
    )
    steps: int | None = option(
        None,
        parsing.count,
        Flag(
            HelpSection.DATA, "continue each prompt for this many tokens (default: 8)", "N", type=int, commands=_RUNNING
        ),
    )
    state: tuple[str, ...] = option(
        (),
        parsing.states,
        Flag(
            HelpSection.DATA,
            "an output that is fed back, if that is not found",
            "OUTPUT:INPUT",
            nargs="+",
            commands=_RUNNING,
        ),
    )

    input_shapes: tuple[str, ...] = option(
        (),
        parsing.shapes,
        Flag(
            HelpSection.RANDOM,
            "shapes of random inputs, images and first states: name:[1,3,224,224]",
            "SHAPE",
            nargs="+",
            commands=_RUNNING,
        ),
    )
    val_range: tuple[str, ...] = option(
        (),
        parsing.ranges,
        Flag(
            HelpSection.RANDOM,
            "ranges of random inputs: name:[0,100], or [0,1] as the default",
            "RANGE",
            nargs="+",
            commands=_RUNNING,
        ),
    )
    seed: int = option(
        0,
        parsing.count,
        Flag(
            HelpSection.RANDOM,
            "the seed of random inputs and random operators (default: 0)",
            "N",
            type=int,
            commands=_RUNNING,
        ),
    )

    given: frozenset[str] = field(default=frozenset(), compare=False)  # the names of those that the user set

    @staticmethod
    def of(**given: Any) -> Options:
        """Options from a user's values, where ``None`` means the default."""
        checked = {}
        for name, value in given.items():
            if name not in DECLARATIONS:
                raise UsageError(f"The option '{name}' is unknown.{suggestion(name, DECLARATIONS)}")
            declaration = DECLARATIONS[name]
            if value is not None:
                value = declaration.check(value, f"--{name}" if declaration.flag else name)
            if value is not None:
                checked[name] = value
        # A switch that is off and an empty list are how a caller leaves those out.
        named = frozenset(name for name, value in checked.items() if value is not False and value not in ((), {}))
        options = Options(**checked, given=named)
        options._refuse_contradictions()
        return options

    @staticmethod
    def among(arguments: Mapping[str, Any]) -> Options:
        """Options from those of a function's or a job's arguments that are options."""
        return Options.of(**{name: value for name, value in arguments.items() if name in DECLARATIONS})

    @property
    def precision(self) -> Format:
        return FORMATS[self.low_precision_type]

    @property
    def reference_providers(self) -> tuple[Provider, ...]:
        """Where FP32 models run. Plugins need TensorRT, so they put it first."""
        names = ("trt", *self.providers) if self.trt_plugins else self.providers
        return tuple(dict.fromkeys(parsing.parse_provider(name, "--providers") for name in names))

    @property
    def device(self) -> Provider | None:
        """Where 16-bit models run, or ``None`` to emulate. The CPU skips the rounding, so it emulates."""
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
        includes = self.nodes_to_include or self.op_types_to_include
        return bool(includes or self.trt_plugins_precision or self.force_io_types)

    @property
    def has_own_criteria(self) -> bool:
        """Whether this call asks for an accuracy. A tolerance that is only inherited from a plan does not count."""
        return not self.given.isdisjoint({"tolerance", "atol", "rtol", "metric"})

    def to_dict(self) -> dict[str, Any]:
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


def option_names(*roles: InPlan) -> list[str]:
    """The options that play one of these roles in a plan."""
    return [name for name, declaration in DECLARATIONS.items() if declaration.in_plan in roles]
