"""ModelOpt's command line, as a program and as functions."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from onnx import ModelProto

from autocast import cli, commands
from autocast import cli as command_line
from autocast.config import CONVERT
from autocast.log import configure_logging


def get_parser() -> argparse.ArgumentParser:
    """The parser of ``python -m autocast``. A flag that is not given is ``None``, which the functions take."""
    parser = cli.parser_of(CONVERT)
    parser.set_defaults(low_precision_type="fp16")
    return parser


def main(argv: Sequence[str] | None = None) -> ModelProto:
    """Convert and save as the command line says, and return the converted model."""
    _, arguments = cli.parse([CONVERT, *(sys.argv[1:] if argv is None else argv)])
    configure_logging(arguments.pop("log_level"))
    return commands.convert_and_summarise(**arguments).to_proto()


if __name__ == "__main__":
    sys.exit(command_line.main())
