"""The command line: parses the arguments, runs the command, and turns every ending into a message and an exit code.

``config.py`` declares the flags, and ``commands.py`` carries out the commands. Without a command's name the command is
``convert``, so ModelOpt's command lines work unchanged. ``record`` and ``compare`` may be followed by ``--`` and the
command line of the user's application.

ONNX and NumPy are imported only after parsing, so that ``--help`` and a mistyped flag are answered at once.
"""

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

from autocast import __version__
from autocast.config import BATCH, CALIBRATE, COMPARE, CONVERT, EMULATE, FLAGS, RECORD, Declaration, Section, flags_of
from autocast.errors import EXIT_SIGNALLED, UsageError, explain, suggestion
from autocast.log import configure_logging, logger
from autocast.system import deferring_interrupts

# The arguments of `compare` that also apply when it judges an application.
_APPLICATION_ARGS = ("original", "converted", "tolerance", "target", "gpu", "verify_on", "seed", "report", "log_level")
# Settings of argparse that a declaration does not express.
_SETTINGS: dict[str, dict[str, Any]] = {"onnx_path": {"required": True}, "log_level": {"default": "INFO"}}
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # at Python's 700, collecting takes a third of the time for a large graph
_SIGPIPE = 13  # Windows has no signal.SIGPIPE


@dataclass(frozen=True)
class _Command:
    description: str
    positionals: Mapping[str, str] = field(default_factory=dict)  # name -> help
    settings: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # argparse's, for flags that differ here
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
    "Exit codes: 0 done, 1 a bug in autocast or a failed job, 2 bad usage or input, 3 tolerance not met, 4 too slow."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See '{self.prog} --help'.")


def parse(argv: list[str]) -> tuple[str, dict[str, Any]]:
    """Return the name of the command, and its arguments by name."""
    command, words = CONVERT, argv
    if argv and argv[0] in _COMMANDS:
        command, *words = argv
    end = words.index("--") if "--" in words else len(words)
    ours = [_with_underscores(word) for word in words[:end]]
    rest = words[end:]  # begins with "--", unless it is empty

    if command == RECORD and not rest[1:] and not {"-h", "--help"}.intersection(ours):
        raise UsageError("Give the application after --, as in: autocast record --output_path feeds -- python app.py")
    _refuse_unknown_flags(command, ours)
    if command == CONVERT and ours and not ours[0].startswith("-"):
        hint = suggestion(ours[0], _COMMANDS) or f" To convert a model, write --onnx_path {ours[0]}."
        if ours[0].endswith(".toml"):
            hint = f" To run a job file, write: autocast batch {ours[0]}"
        raise UsageError(f"'{ours[0]}' is not a command.{hint}")

    parser = parser_of(command)
    if command == COMPARE:
        return _parse_compare(parser, ours, rest)
    if command == RECORD:
        return RECORD, vars(parser.parse_args(ours)) | {"application": rest[1:]}
    return command, vars(parser.parse_args(ours + rest))


def _parse_compare(parser: _Parser, ours: list[str], rest: list[str]) -> tuple[str, dict[str, Any]]:
    """Parse ``compare``. What follows ``--`` is an application, unless the two models are still to come."""
    arguments = vars(parser.parse_intermixed_args(ours))
    application = rest[1:]
    lacks_a_model = None in (arguments["original"], arguments["converted"])
    models_follow = lacks_a_model and (not arguments["calibration_data"] or all(map(os.path.exists, application)))
    if models_follow or not rest:
        return COMPARE, _with_both_models(parser, ours + rest)
    if not application:
        parser.error("give the application after --, as in: -- python app.py")
    for name, value in arguments.items():
        if value is not None and name not in _APPLICATION_ARGS:
            parser.error(f"--{name} does not go with an application, which feeds the models and is judged itself")
    return "compare_application", {name: arguments[name] for name in _APPLICATION_ARGS} | {"command": application}


def _with_both_models(parser: _Parser, words: list[str]) -> dict[str, Any]:
    """Parse the arguments of ``compare``, and take back any model that argparse gave to ``-d``.

    ``-d`` takes all the words after it, so in ``-d DATA ORIGINAL CONVERTED`` it also holds the two models. They are
    taken to be its last words that end in .onnx, or else its last words.
    """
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


def _with_underscores(word: str) -> str:
    """Spell ``--keep-io-types`` as ``--keep_io_types``, and leave any value after ``=`` as it is."""
    if not word.startswith("--"):
        return word
    name, equals, value = word[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


def _refuse_unknown_flags(command: str, words: Sequence[str]) -> None:
    """Refuse a flag that the command does not take. argparse would too, but without suggesting another."""
    known = [f"--{name}" for name in (*flags_of(command), "help", "version")]
    for word in words:
        flag = word.partition("=")[0]
        if not flag.startswith("--") or flag in known:
            continue
        if flag[2:] in FLAGS:
            raise UsageError(f"'{command}' does not take {flag}. Its {parser_of(command).format_usage().strip()}")
        raise UsageError(f"The flag {flag} is unknown.{suggestion(flag, known) or ' See --help.'}")


def parser_of(name: str) -> _Parser:
    command = _COMMANDS[name]
    program = "autocast" if name == CONVERT else f"autocast {name}"
    required = " ".join(command.positionals).upper() or "--onnx_path MODEL --calibration_data DATA"
    usage = command.usage or f"{required} [options]"
    parser = _Parser(program, f"{program} {usage}", command.description, _EPILOG, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"autocast {__version__}")
    for positional, text in command.positionals.items():
        parser.add_argument(positional, nargs="?" if name == COMPARE else None, metavar=positional.upper(), help=text)

    sections = {section: parser.add_argument_group(section) for section in Section}
    for flag_name in flags_of(name):
        flag = FLAGS[flag_name]
        spellings = filter(None, [f"--{flag_name}", flag.short])
        settings = _argparse_settings(flag) | _SETTINGS.get(flag_name, {}) | command.settings.get(flag_name, {})
        sections[flag.section].add_argument(*spellings, **settings)
    return parser


def _argparse_settings(flag: Declaration) -> dict[str, Any]:
    kind = flag.kind
    if kind.metavar is None:
        return {"help": flag.help, "action": "store_true"}
    settings = {"help": flag.help, "metavar": kind.metavar, "type": kind.type}
    if kind.nargs is not None:
        settings |= {"nargs": kind.nargs, "action": "extend"}
    elif kind.repeats:
        settings["action"] = "append"
    return settings


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, which job schedulers send. It unwinds as Ctrl-C does, so temporary files are removed."""


def _terminate(*_: object) -> None:
    raise _Terminated


def _function_of(command: str) -> Callable[..., int]:
    """Import the command's function. ``record`` lies apart, so that an application need not wait for the converter."""
    if command == RECORD:
        from autocast.apps.record import record_application

        return record_application
    from autocast import commands

    function: Callable[..., int] = getattr(commands, command)
    return function


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit code."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _terminate)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # spares the interpreter's last collection, which would walk every graph
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the console's encoding may lack a name's characters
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
