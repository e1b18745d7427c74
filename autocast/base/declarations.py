"""How an option is declared: its check, its flag and its role in a plan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import Any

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
