"""A plan: every decision of a conversion, and nothing that depends on the weights' values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from autocast import stored
from autocast.arrays import FORMATS
from autocast.config import FUSERS, InPlan, Options, option_names
from autocast.errors import UsageError
from autocast.files import AnyPath

# Why a node is FP32. Plans and reports store a reason as ``heading: detail``.


class Heading(StrEnum):
    """The kinds of reason, which ``docs/verdict.md`` explains. Their texts are public."""

    UNSUPPORTED = "cannot be low"
    INTERFACE = "interface"
    EXCLUDED = "excluded"
    DEEP_REDUCTION = "deep reduction"
    TOO_LARGE = "too large"
    TOO_SMALL = "too small"
    RANGE_UNKNOWN = "range unknown"
    VARIANCE = "variance"
    GUARD = "guard"
    RUNNING_SUM = "running sum"
    DECISION = "decision"
    LENGTH = "length"
    ANGLE = "angle"
    COORDINATES = "coordinates"
    POSITION = "position"
    WHOLE_NUMBER = "whole number"
    QUANTIZATION_SCALE = "quantization scale"
    TOLERANCE = "tolerance"
    TIED = "tied"
    FEWER_BYTES = "fewer bytes"
    BY_PLAN = "by plan"


@dataclass(frozen=True)
class Reason:
    heading: Heading | str  # a user who edits a plan may write any text
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.heading}: {self.detail}" if self.detail else str(self.heading)

    @staticmethod
    def from_stored(text: str) -> Reason:
        """The reason that a plan or a report holds as this text."""
        heading, _, detail = text.partition(": ")
        if not detail:
            return Reason(text)
        return Reason(_HEADINGS.get(heading, heading), detail)


_HEADINGS = {str(heading): heading for heading in Heading}


# A plan: every decision of a conversion, and nothing that depends on the weights' values.

VERSION = 4
_MAX_STORED_EXPONENT = 60

_KEYS = ("format", "version", "graph", "options", "fp32", "fp32_arithmetic", "rescaled", "masks", "rewritten", "fuser")
_STORED_OPTIONS = option_names(InPlan.BINDING, InPlan.DEFAULT)


@dataclass(frozen=True)
class Plan:
    """Replays a conversion. Only ``save``, ``load`` and ``to_dict`` are public."""

    graph: str  # a fingerprint of the graph's structure
    options: Options
    fp32: Mapping[str, Reason]  # by node name; every other node that can be 16-bit is
    exponents: Mapping[str, int] = field(default_factory=dict)  # tensor -> k, held as its value / 2^k
    masks: tuple[str, ...] = ()  # constants and inputs that are clamped
    fp32_arithmetic: Mapping[str, Reason] = field(default_factory=dict)  # 16-bit nodes that compute in FP32
    rewritten: tuple[str, ...] = ()  # the nodes that were folded, joined or taken apart beforehand
    fuser: str | None = None  # the library that fused the graph before that
    origin: str = field(default="the plan", compare=False)  # what messages call it

    def to_dict(self) -> dict[str, Any]:
        """The plan as it is saved."""
        options = {name: getattr(self.options, name) for name in _STORED_OPTIONS}
        if self.options.metric is not None:
            options["tolerance"] = None  # a plan cannot hold the metric, without which its limit means nothing
        document: dict[str, Any] = stored.strict(
            {
                **stored.header("plan", VERSION),
                "graph": self.graph,
                "options": options,
                "fp32": {name: str(reason) for name, reason in self.fp32.items()},
                "fp32_arithmetic": {name: str(reason) for name, reason in self.fp32_arithmetic.items()},
                "rescaled": self.exponents,
                "masks": self.masks,
                "rewritten": self.rewritten,
                "fuser": self.fuser,
            }
        )
        return document

    def save(self, path: AnyPath) -> None:
        """Write the plan as JSON to ``path``."""
        stored.write_json(path, self.to_dict())

    @staticmethod
    def load(path: AnyPath) -> Plan:
        """Read the plan at ``path``, which this release or an earlier one wrote."""
        root = stored.read_json(path, "plan", VERSION)
        if "parts" in root.value:
            raise UsageError(f"{path}: this is the plan of a folder. Give that folder as the model.")
        return Plan.from_stored(root, str(path))

    @staticmethod
    def from_stored(root: stored.Entry, origin: str) -> Plan:
        root.check_keys(_KEYS)
        rewritten = root["rewritten"].elements() if "rewritten" in root.value else []  # since version 3
        arithmetic = root["fp32_arithmetic"].items() if "fp32_arithmetic" in root.value else []  # since version 2
        return Plan(
            graph=root["graph"].of(str),
            options=_read_options(root["options"]),
            fp32={name: _read_reason(entry) for name, entry in root["fp32"].items()},
            exponents={name: _read_exponent(entry) for name, entry in root["rescaled"].items()},
            masks=tuple(entry.of(str) for entry in root["masks"].elements()),
            fp32_arithmetic={name: _read_reason(entry) for name, entry in arithmetic},
            rewritten=tuple(entry.of(str) for entry in rewritten),
            fuser=_read_fuser(root["fuser"]) if "fuser" in root.value else None,
            origin=origin,
        )

    def applied_to(self, options: Options) -> Options:
        """The user's options, with this plan's in place of those that were not given. A contradiction is refused."""
        given = options.given
        contradicting = [name for name in option_names(InPlan.SETTLED) if name in given]
        for name in option_names(InPlan.BINDING):
            if name in given and getattr(options, name) != getattr(self.options, name):
                contradicting.append(name)
        if contradicting:
            raise UsageError(
                f"--{contradicting[0]} contradicts {self.origin}, which already holds that decision. "
                "Drop the flag, or edit the plan."
            )
        inherited = {name: getattr(self.options, name) for name in _STORED_OPTIONS if name not in given}
        if options.metric is not None or self.options.metric is not None:
            inherited.pop("tolerance", None)
        return replace(options, **inherited)


@dataclass(frozen=True)
class FolderPlan:
    """The plans of a folder's parts, by their names."""

    parts: Mapping[str, Plan]

    @property
    def options(self) -> Options:
        return next(iter(self.parts.values())).options

    def to_dict(self) -> dict[str, Any]:
        """The plan as it is saved."""
        return {**stored.header("plan", VERSION), "parts": {name: plan.to_dict() for name, plan in self.parts.items()}}

    def save(self, path: AnyPath) -> None:
        """Write the plan as JSON to ``path``."""
        stored.write_json(path, self.to_dict())

    @staticmethod
    def load(path: AnyPath) -> FolderPlan:
        root = stored.read_json(path, "plan", VERSION)
        if not root.value.get("parts"):
            raise UsageError(f"{path}: this is the plan of one model. Give that model, or a folder's --save_plan.")
        root.check_keys(("format", "version", "parts"))
        return FolderPlan({name: Plan.from_stored(part, f"{path} ({name})") for name, part in root["parts"].items()})


def _read_options(entry: stored.Entry) -> Options:
    entry.check_keys(_STORED_OPTIONS)
    given = dict(entry.value)
    try:
        return Options.of(**given)
    except UsageError as error:
        raise UsageError(f"{entry.file}: {error}") from error


def _read_reason(entry: stored.Entry) -> Reason:
    text = entry.of(str)
    if text.strip().lower() in FORMATS:
        entry.refuse("holds a reason, not a type. Delete its line to let the node go to 16 bits.")
    return Reason.from_stored(text)


def _read_exponent(entry: stored.Entry) -> int:
    exponent = entry.of(int)
    if abs(exponent) > _MAX_STORED_EXPONENT:
        entry.refuse(f"must lie between -{_MAX_STORED_EXPONENT} and {_MAX_STORED_EXPONENT}.")
    return exponent


def _read_fuser(entry: stored.Entry) -> str | None:
    if entry.value not in (None, *FUSERS):
        entry.refuse(f"must be null, {' or '.join(FUSERS)}.")
    return None if entry.value is None else entry.of(str)
