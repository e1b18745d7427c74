"""The commands and their flags. Nothing heavy is imported here, so that ``--help`` is quick."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from autocast.base.errors import UsageError, suggestion
from autocast.base.log import LEVELS
from autocast.base.version import VERSION

CONVERT = "convert"


def _flag(
    help: str, metavar: str | None = None, *short: str, **settings: Any
) -> tuple[tuple[str, ...], dict[str, Any]]:
    return short, {"help": help, **({"metavar": metavar} if metavar else {"action": "store_true"}), **settings}


_LIST: dict[str, Any] = {"nargs": "*", "action": "extend"}
_SOME: dict[str, Any] = {"nargs": "+", "action": "extend"}
_FLAGS = {
    "onnx_path": _flag("the FP32 model", "MODEL", required=True),
    "output_path": _flag("where to write (default: NAME.fp16.onnx or NAME.bf16.onnx beside the model)", "FILE"),
    "calibration_data": _flag(
        ".npz, .npy, .safetensors, Polygraphy .json, folders, globs or script.py[:function] (default: random inputs)",
        "DATA",
        "-d",
        **_SOME,
    ),
    "low_precision_type": _flag("fp16 (the default) or bf16", "TYPE", "-t"),
    "keep_io_types": _flag("leave the model's inputs and outputs in FP32"),
    "target": _flag("whose kernels must exist: any (the default), cuda or tensorrt", "NAME"),
    "opset": _flag("raise the opset to at least this", "N", type=int),
    "external_data": _flag("write the weights to OUTPUT.data, as is always done above 2 GB"),
    "tolerance": _flag(
        "the relative error to stay within (default: 0.01 for fp16, 0.05 for bf16)", "ERROR", type=float
    ),
    "verify_samples": _flag("verify on at most this many feeds (default: 64; 0 skips it)", "N", type=int),
    "verify_on": _flag("verify on a real device, not by emulation: cuda[:N], trt, dml[:N] or webgpu", "PROVIDER"),
    "no_rescale": _flag("never scale weights by powers of two"),
    "nodes_to_exclude": _flag("keep in FP32 the nodes whose names start with a match", "REGEX", "-ne", **_LIST),
    "nodes_to_include": _flag("force these nodes to 16 bits; include beats exclude", "REGEX", "-ni", **_LIST),
    "op_types_to_exclude": _flag("keep these operator types in FP32", "OP", "-ope", **_LIST),
    "op_types_to_include": _flag("force these operator types to 16 bits", "OP", "-opi", **_LIST),
    "data_max": _flag(
        "keep a node in FP32 above this activation (default: from the format; inf: never)", "X", type=float
    ),
    "init_max": _flag("the same for weights (default: the format's largest value)", "X", type=float),
    "init_conversion_max_bytes": _flag("store larger weights in FP32, and cast them at run time", "N", type=float),
    "max_depth_of_reduction": _flag("keep a node in FP32 if it sums more terms", "N", type=float),
    "providers": _flag(
        "where the FP32 model runs: cpu (the default), cuda[:N], trt, dml[:N], webgpu", "PROVIDER", **_SOME
    ),
    "trt_plugins": _flag("TensorRT plugin libraries", "LIBRARY", **_LIST),
    "trt_plugins_precision": _flag("a plugin's types: Op:fp16 or Op:[fp16,fp32]:[fp16]", "TYPES", **_LIST),
    "input_shapes": _flag("shapes of random inputs: name:[1,3,224,224]", "SHAPE", **_SOME),
    "val_range": _flag("ranges of random inputs: name:[0,100], or [0,1] as the default", "RANGE", **_SOME),
    "seed": _flag("the seed of random inputs and random operators (default: 0)", "N", type=int),
    "statistics": _flag("use these files from 'autocast calibrate', and skip calibration", "FILE", **_SOME),
    "plan": _flag("replay this plan", "FILE"),
    "save_plan": _flag("write the plan here", "FILE"),
    "report": _flag("write a .json or .html report; may be given twice", "FILE", action="append"),
    "shard": _flag("take every N-th feed or job, from the I-th (counted from 0)", "I/N"),
    "workers": _flag("start this many local Dask workers, one for each GPU", "N", type=int),
    "scheduler": _flag("use the workers of this Dask scheduler", "ADDRESS"),
    "log_level": _flag(f"{', '.join(LEVELS)} (default: INFO)", "LEVEL", default="INFO"),
    "calibrate_per_node": _flag("accepted for ModelOpt's sake, and not needed"),
    "use_standalone_type_inference": _flag("accepted for ModelOpt's sake, and not needed"),
}

_RANDOM = {"random inputs, without calibration data": "input_shapes val_range seed"}
_COMMANDS: dict[str, tuple[str, dict[str, str], dict[str, str]]] = {
    CONVERT: (
        "Convert an FP32 ONNX model to mixed FP16 or BF16, and verify the result. "
        "Other commands, each with its own --help: compare, calibrate, batch.",
        {},
        {
            "files": "onnx_path calibration_data output_path report save_plan plan statistics",
            "the result": "low_precision_type keep_io_types target opset external_data init_conversion_max_bytes",
            "accuracy": "tolerance verify_samples verify_on no_rescale",
            "choosing nodes": "nodes_to_exclude nodes_to_include op_types_to_exclude op_types_to_include "
            "data_max init_max max_depth_of_reduction",
            "devices": "providers trt_plugins trt_plugins_precision",
            **_RANDOM,
            "other": "log_level calibrate_per_node use_standalone_type_inference",
        },
    ),
    "compare": (
        "Judge any converter's FP16 or BF16 model against its original.",
        {"original": "the FP32 model", "converted": "the model to judge"},
        {
            "comparing": "calibration_data tolerance verify_samples verify_on report providers trt_plugins log_level",
            **_RANDOM,
        },
    ),
    "calibrate": (
        "Measure the range of every tensor, for --statistics.",
        {},
        {
            "calibrating": "onnx_path calibration_data output_path providers trt_plugins log_level",
            "sharing the work": "shard workers scheduler",
            **_RANDOM,
        },
    ),
    "batch": (
        "Run the jobs in a TOML file, and skip those that are already done.",
        {"jobs": "the job file"},
        {"running": "report shard workers scheduler log_level"},
    ),
}
_OWN_HELP = {
    ("calibrate", "output_path"): "where to write (default: NAME.statistics.json beside the model)",
    ("batch", "report"): "write a .json summary",
}
_EXIT_CODES = "Exit codes: 0 done, 1 a fault of ours or a failed job, 2 bad usage or input, 3 tolerance not met."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See '{self.prog} --help'.")


def flags_of(command: str) -> list[str]:
    return [name for names in _COMMANDS[command][2].values() for name in names.split()]


def _parser(command: str) -> _Parser:
    description, positionals, groups = _COMMANDS[command]
    prog = "autocast" if command == CONVERT else f"autocast {command}"
    needed = [name.upper() for name in positionals] or ["--onnx_path MODEL --calibration_data DATA"]
    usage = f"{prog} {' '.join(needed)} [options]"
    parser = _Parser(prog, usage, description, f"Flags also work with hyphens. {_EXIT_CODES}", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"autocast {VERSION}")
    for name, text in positionals.items():
        parser.add_argument(name, metavar=name.upper(), help=text)
    for title, names in groups.items():
        group = parser.add_argument_group(title)
        for name in names.split():
            short, settings = _FLAGS[name]
            if command == "compare" and name == "calibration_data":
                settings = settings | {"nargs": 1}  # so that it may stand before the two models
            settings = settings | {"help": _OWN_HELP.get((command, name), settings["help"])}
            group.add_argument(f"--{name}", *short, **settings)
    return parser


def _with_underscores(word: str) -> str:
    flag, equals, value = word.partition("=")
    return f"--{flag[2:].replace('-', '_')}{equals}{value}" if flag.startswith("--") else word


def parse(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and its arguments by name."""
    words = [_with_underscores(word) for word in argv]
    command = words.pop(0) if words and words[0] in _COMMANDS else CONVERT
    known = [f"--{name}" for name in (*flags_of(command), "help", "version")]
    for flag in (word.partition("=")[0] for word in words if word.startswith("--") and word != "--"):
        if flag not in known:
            raise UsageError(f"The flag {flag} is unknown.{suggestion(flag, known) or ' See --help.'}")
    if command == CONVERT and words and not words[0].startswith("-"):
        hint = suggestion(words[0], _COMMANDS) or f" To convert a model, write --onnx_path {words[0]}."
        raise UsageError(f"'{words[0]}' is not a command.{hint}")
    return command, vars(_parser(command).parse_args(words))
