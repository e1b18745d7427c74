"""The entry point: turns every way of ending into one message and an exit code."""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from autocast.config import BATCH, CALIBRATE, COMPARE, CONVERT, DECLARATIONS, EMULATE, RECORD, Flag, HelpSection
from autocast.errors import EXIT_SIGNALLED, UsageError, explain, suggestion
from autocast.log import LEVELS, configure_logging, logger
from autocast.stored import VERSION
from autocast.system import deferring_interrupts

# The commands and their flags. Nothing heavy is imported here, so that ``--help`` is quick.

# The arguments that are not options: the files, and where the work runs.
_ARGUMENTS = {
    "onnx_path": Flag(
        HelpSection.FILES, "the FP32 model, or the folder of an export", "MODEL", commands=(CONVERT, CALIBRATE)
    ),
    "calibration_data": Flag(
        HelpSection.FILES,
        ".npz, .npy, .safetensors, Polygraphy .json, images, recordings, folders, globs or "
        "script.py[:function] (default: random inputs)",
        "DATA",
        "-d",
        nargs="+",
        commands=(CONVERT, COMPARE, CALIBRATE),
    ),
    "output_path": Flag(
        HelpSection.FILES,
        "where to write (default: NAME.fp16.onnx or NAME.bf16.onnx beside the model)",
        "PATH",
        commands=(CONVERT, CALIBRATE, RECORD, EMULATE),
    ),
    "report": Flag(
        HelpSection.FILES,
        "write a .json or .html report; may be given twice",
        "FILE",
        repeats=True,
        commands=(CONVERT, COMPARE, BATCH),
    ),
    "save_plan": Flag(HelpSection.FILES, "write the plan here", "FILE"),
    "plan": Flag(HelpSection.FILES, "replay this plan", "FILE"),
    "statistics": Flag(
        HelpSection.FILES, "use these files from 'autocast calibrate', and skip calibration", "FILE", nargs="+"
    ),
    "shard": Flag(
        HelpSection.WORKERS,
        "take every N-th feed or job, from the I-th (counted from 0)",
        "I/N",
        commands=(CALIBRATE, BATCH),
    ),
    "workers": Flag(
        HelpSection.WORKERS,
        "start this many local Dask workers, one for each GPU",
        "N",
        type=int,
        commands=(CALIBRATE, BATCH),
    ),
    "scheduler": Flag(
        HelpSection.WORKERS, "use the workers of this Dask scheduler", "ADDRESS", commands=(CALIBRATE, BATCH)
    ),
    "log_level": Flag(
        HelpSection.OTHER,
        f"{', '.join(LEVELS)} (default: INFO)",
        "LEVEL",
        commands=(CONVERT, COMPARE, CALIBRATE, RECORD, EMULATE, BATCH),
    ),
    "calibrate_per_node": Flag(HelpSection.OTHER, "accepted for compatibility with ModelOpt, and not needed"),
    "use_standalone_type_inference": Flag(
        HelpSection.OTHER, "accepted for compatibility with ModelOpt, and not needed"
    ),
}
_FLAGS = _ARGUMENTS | {name: option.flag for name, option in DECLARATIONS.items() if option.flag is not None}

COMPARE_APPLICATION = "compare_application"
_WITH_AN_APPLICATION = (
    "original",
    "converted",
    "tolerance",
    "target",
    "gpu",
    "verify_on",
    "seed",
    "report",
    "log_level",
)

# Settings of argparse that a Flag does not express.
_SETTINGS: dict[str, dict[str, Any]] = {
    "onnx_path": {"required": True},
    "log_level": {"default": "INFO"},
}


@dataclass(frozen=True)
class _Command:
    description: str
    positionals: Mapping[str, str] = field(default_factory=dict)  # name -> help
    settings: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # for flags that differ in this command
    usage: str = ""


_COMMANDS = {
    CONVERT: _Command(
        "Convert an FP32 ONNX model to mixed FP16 or BF16, and verify the result. "
        "Other commands, each with its own --help: record, compare, emulate, calibrate, batch."
    ),
    COMPARE: _Command(
        "Judge any converter's FP16 or BF16 model against its original: on data, or by what a command prints.",
        positionals={"original": "the FP32 model, or a folder of them", "converted": "the model or folder to judge"},
        usage="ORIGINAL CONVERTED [options] [-- COMMAND]",
    ),
    CALIBRATE: _Command(
        "Measure the range of every tensor, for --statistics.",
        settings={
            "onnx_path": {"help": "the FP32 model"},
            "output_path": {"help": "where to write (default: NAME.statistics.json beside the model)"},
        },
    ),
    RECORD: _Command(
        "Run an application, and save the feeds that it gives its ONNX Runtime sessions, as calibration data.",
        settings={"output_path": {"help": "the recording's folder", "required": True}},
        usage="--output_path FOLDER [options] -- COMMAND",
    ),
    EMULATE: _Command(
        "Write a model that has a result's interface, and rounds as the target does on any CPU.",
        positionals={"model": "a converted model, or a folder of them"},
        settings={"output_path": {"help": "where to write (default: NAME.emulated.onnx beside the model)"}},
    ),
    BATCH: _Command(
        "Run the jobs in a TOML file, and skip those that are already done.",
        positionals={"jobs": "the job file"},
        settings={"report": {"help": "write a .json summary"}},
    ),
}
_EPILOG = (
    "Flags also work with hyphens. "
    "Exit codes: 0 done, 1 a fault of ours or a failed job, 2 bad usage or input, 3 tolerance not met, 4 too slow."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See '{self.prog} --help'.")


def parse(argv: list[str]) -> tuple[str, dict[str, Any]]:
    """The command, and its arguments by name."""
    if argv[:1] == [RECORD]:
        return RECORD, _parse_record(argv[1:])
    if argv[:1] == [COMPARE] and "--" in argv:
        return _parse_compare(argv)
    words = [_with_underscores(word) for word in argv]
    command = CONVERT
    if words and words[0] in _COMMANDS:
        command = words.pop(0)
    _refuse_unknown_flags(command, words)
    if command == CONVERT and words and not words[0].startswith("-"):
        hint = suggestion(words[0], _COMMANDS) or f" To convert a model, write --onnx_path {words[0]}."
        if words[0].endswith(".toml"):
            hint = f" To run a job file, write: autocast batch {words[0]}"
        raise UsageError(f"'{words[0]}' is not a command.{hint}")
    parser = parser_of(command)
    if command == COMPARE:
        return command, _with_both_models(parser, words)
    return command, vars(parser.parse_args(words))


def _with_both_models(parser: _Parser, words: list[str]) -> dict[str, Any]:
    """``-d`` takes all the words after it, so in ``-d DATA ORIGINAL CONVERTED`` the models are its last."""
    arguments = vars(parser.parse_intermixed_args(words))
    given = [model for model in (arguments["original"], arguments["converted"]) if model is not None]
    data = arguments["calibration_data"] or []
    lacking = 2 - len(given)
    if lacking and len(data) <= lacking:
        parser.error("give two models, ORIGINAL and CONVERTED")
    likeliest_last = sorted(range(len(data)), key=lambda place: data[place].lower().endswith(".onnx"))
    taken = likeliest_last[len(data) - lacking :]
    original, converted = sorted([*given, *(data[place] for place in taken)], key=words.index)
    rest = [word for place, word in enumerate(data) if place not in taken]
    return arguments | {"original": original, "converted": converted, "calibration_data": rest or None}


def _parse_compare(argv: list[str]) -> tuple[str, dict[str, Any]]:
    """What follows ``--`` is an application, unless the two models are still to come."""
    end = argv.index("--")
    words = [_with_underscores(word) for word in argv[1:end]]
    _refuse_unknown_flags(COMPARE, words)
    parser = parser_of(COMPARE)
    arguments = vars(parser.parse_intermixed_args(words))
    models_to_come = [arguments["original"], arguments["converted"]].count(None)
    if models_to_come and (not arguments["calibration_data"] or all(map(os.path.exists, argv[end + 1 :]))):
        return COMPARE, _with_both_models(parser, [*words, *argv[end:]])
    if not argv[end + 1 :]:
        parser.error("give the application after --, as in: -- python app.py")
    for name, value in arguments.items():
        if value is not None and name not in _WITH_AN_APPLICATION:
            parser.error(f"--{name} does not go with an application, which feeds the models and is judged itself")
    return COMPARE_APPLICATION, {name: arguments[name] for name in _WITH_AN_APPLICATION} | {"command": argv[end + 1 :]}


def _parse_record(argv: list[str]) -> dict[str, Any]:
    """All that follows ``--`` is the application's."""
    end = argv.index("--") if "--" in argv else len(argv)
    words, application = [_with_underscores(word) for word in argv[:end]], argv[end + 1 :]
    if not application and not {"-h", "--help"}.intersection(words):
        raise UsageError("Give the application after --, as in: autocast record --output_path feeds -- python app.py")
    _refuse_unknown_flags(RECORD, words)
    return {**vars(parser_of(RECORD).parse_args(words)), "application": application}


def flags_of(command: str) -> list[str]:
    return [name for name, flag in _FLAGS.items() if command in flag.commands]


def _with_underscores(word: str) -> str:
    if not word.startswith("--"):
        return word
    name, equals, value = word[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


def _refuse_unknown_flags(command: str, words: Sequence[str]) -> None:
    """argparse would refuse them too, but without a suggestion."""
    known = [f"--{name}" for name in (*flags_of(command), "help", "version")]
    for word in words:
        flag = word.partition("=")[0]
        if flag.startswith("--") and flag[2:] in _FLAGS and flag not in known:
            raise UsageError(f"'{command}' does not take {flag}. Its {parser_of(command).format_usage().strip()}")
        if flag.startswith("--") and word != "--" and flag not in known:
            raise UsageError(f"The flag {flag} is unknown.{suggestion(flag, known) or ' See --help.'}")


def parser_of(name: str) -> _Parser:
    command = _COMMANDS[name]
    program = "autocast" if name == CONVERT else f"autocast {name}"
    required = " ".join(command.positionals).upper() or "--onnx_path MODEL --calibration_data DATA"
    usage = command.usage or f"{required} [options]"
    parser = _Parser(program, f"{program} {usage}", command.description, _EPILOG, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"autocast {VERSION}")
    for positional, text in command.positionals.items():
        parser.add_argument(positional, nargs="?" if name == COMPARE else None, metavar=positional.upper(), help=text)

    sections = {group: parser.add_argument_group(group) for group in HelpSection}
    for flag_name in flags_of(name):
        flag = _FLAGS[flag_name]
        spellings = filter(None, [f"--{flag_name}", flag.short])
        settings = _argparse_settings(flag) | _SETTINGS.get(flag_name, {}) | command.settings.get(flag_name, {})
        sections[flag.group].add_argument(*spellings, **settings)
    return parser


def _argparse_settings(flag: Flag) -> dict[str, Any]:
    if flag.metavar is None:
        return {"help": flag.help, "action": "store_true"}
    settings = {"help": flag.help, "metavar": flag.metavar, "type": flag.type}
    if flag.nargs is not None:
        settings |= {"nargs": flag.nargs, "action": "extend"}
    elif flag.repeats:
        settings["action"] = "append"
    return settings


# The entry point: turns every way of ending into one message and an exit code.

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # at Python's 700, collecting takes a third of the time for a large graph
_SIGPIPE = 13  # Windows has no signal.SIGPIPE


class _Terminated(KeyboardInterrupt):
    """A scheduler's SIGTERM unwinds as Ctrl-C does, so that temporary files are removed."""


def _terminate(*_: object) -> None:
    raise _Terminated


def _function_of(command: str) -> Callable[..., int]:
    """An application that is recorded does not wait for the converter's imports."""
    if command == RECORD:
        from autocast.apps.record import record_application

        return record_application
    from autocast.commands import COMMANDS

    return COMMANDS[command]


def main(argv: Sequence[str] | None = None) -> int:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _terminate)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # spares the interpreter's last collection, which would walk every graph
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names from a model, on a narrow console
    try:
        command, arguments = parse(sys.argv[1:] if argv is None else list(argv))
        configure_logging(arguments.pop("log_level"))
        with deferring_interrupts():
            run = _function_of(command)
        code = run(**arguments)
    except KeyboardInterrupt as interrupt:
        return EXIT_SIGNALLED + (signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT)
    except BrokenPipeError:  # as under `| head`; the files are already written
        return EXIT_SIGNALLED + _SIGPIPE
    except Exception as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):  # a later import was interrupted
            return EXIT_SIGNALLED + signal.SIGINT
        logger.debug("The traceback:", exc_info=True)
        code, message = explain(error)
        if sys.stderr is not None:
            with suppress(OSError):
                print(f"error: {message}", file=sys.stderr)
    return code
