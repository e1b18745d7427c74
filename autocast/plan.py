"""A plan holds every decision of a conversion, so that the conversion can be saved, edited and replayed.

Planning needs calibration data and many runs of the model. Applying a plan needs neither, and gives the same bytes.
A plan holds nothing that depends on the values of the weights, so it also applies to a retrained model. It is tied to
its model by a fingerprint of the graph's structure.

A plan lists the nodes that stay in FP32, and every other node that can be 16-bit becomes so. Each listed node has a
reason, which plans and reports store as the text ``heading: detail``. ``docs/formats.md`` describes the file.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta, Struct

from autocast import stored
from autocast.arrays import FORMATS
from autocast.config import FUSERS, InPlan, Options, option_names
from autocast.errors import UsageError
from autocast.files import AnyPath

VERSION = 4
_STORED_OPTIONS = option_names(InPlan.BINDING, InPlan.DEFAULT)


class Heading(StrEnum):
    """The kinds of reason, which ``docs/precision.md`` explains. Their texts are public."""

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
    NO_GAIN = "no gain"
    BY_PLAN = "by plan"


@dataclass(frozen=True)
class Reason:
    """Why a node stays in FP32."""

    heading: Heading | str  # a user who edits a plan may write any text
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.heading}: {self.detail}" if self.detail else str(self.heading)

    @staticmethod
    def from_stored(text: str) -> Reason:
        """Return the reason that a plan or a report holds as this text."""
        heading, _, detail = text.partition(": ")
        if not detail:
            return Reason(text)
        return Reason(_HEADINGS.get(heading, heading), detail)


_HEADINGS = {str(heading): heading for heading in Heading}


class _StoredPlan(Struct, kw_only=True):
    """The keys of a plan's file. Those with a default are missing from older versions."""

    graph: str
    options: dict[str, Any]
    fp32: dict[str, str]
    fp32_arithmetic: dict[str, str] = {}  # since version 2
    rescaled: dict[str, Annotated[int, Meta(ge=-60, le=60)]]
    masks: tuple[str, ...]
    rewritten: tuple[str, ...] = ()  # since version 3
    fuser: str | None = None  # since version 3


@dataclass(frozen=True)
class Plan:
    """The decisions for one model. Only ``save``, ``load`` and ``to_dict`` are public."""

    graph: str  # a fingerprint of the graph's structure
    options: Options
    fp32: Mapping[str, Reason]  # by node name; every other node that can be 16-bit is
    exponents: Mapping[str, int] = field(default_factory=dict)  # tensor -> k, where it holds its value / 2^k
    masks: tuple[str, ...] = ()  # constants and inputs that are clamped
    fp32_arithmetic: Mapping[str, Reason] = field(default_factory=dict)  # 16-bit nodes that compute in FP32
    rewritten: tuple[str, ...] = ()  # the nodes that were folded, fused or unfused before planning
    fuser: str | None = None  # the library that --fuse ran on the graph
    origin: str = field(default="the plan", compare=False)  # what error messages call the plan

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as it is saved."""
        options = {name: getattr(self.options, name) for name in _STORED_OPTIONS}
        if self.options.metric is not None:
            options["tolerance"] = None  # a plan cannot hold the metric, without which its limit means nothing
        content = _StoredPlan(
            graph=self.graph,
            options=options,
            fp32={name: str(reason) for name, reason in self.fp32.items()},
            fp32_arithmetic={name: str(reason) for name, reason in self.fp32_arithmetic.items()},
            rescaled=dict(self.exponents),
            masks=self.masks,
            rewritten=self.rewritten,
            fuser=self.fuser,
        )
        return stored.to_document("plan", VERSION, content)

    def save(self, path: AnyPath) -> None:
        """Write the plan as JSON to ``path``."""
        stored.write_json(path, self.to_dict())

    @staticmethod
    def load(path: AnyPath) -> Plan:
        """Read the plan at ``path``, which this release or an earlier one wrote."""
        document = stored.read_document(path, "plan", VERSION)
        if "parts" in document:
            raise UsageError(f"{path}: this is the plan of a folder. Give that folder as the model.")
        return _read_plan(document, str(path))

    def applied_to(self, options: Options) -> Options:
        """Return the user's options, with this plan's in place of those not given. Refuses a contradiction."""
        given = options.given
        contradicting = [name for name in option_names(InPlan.REPLACED) if name in given]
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
            inherited.pop("tolerance", None)  # a limit for a metric and one for the built-in error differ in meaning
        return replace(options, **inherited)


@dataclass(frozen=True)
class FolderPlan:
    """The plans of the models in a folder, by their paths within it."""

    parts: Mapping[str, Plan]

    @property
    def options(self) -> Options:
        return next(iter(self.parts.values())).options

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as it is saved."""
        return {**stored.header("plan", VERSION), "parts": {name: plan.to_dict() for name, plan in self.parts.items()}}

    def save(self, path: AnyPath) -> None:
        """Write the plan as JSON to ``path``."""
        stored.write_json(path, self.to_dict())

    @staticmethod
    def load(path: AnyPath) -> FolderPlan:
        document = stored.read_document(path, "plan", VERSION)
        with stored.naming(path):
            if not document.get("parts"):
                raise UsageError("this is the plan of one model. Give that model, or a folder's --save_plan.")
            stored.check_keys(document, ("format", "version", "parts"))
            parts = stored.convert(document["parts"], dict[str, dict[str, Any]], "parts")
        return FolderPlan({name: _read_plan(part, f"{path} ({name})") for name, part in parts.items()})


def _read_plan(document: dict[str, Any], origin: str) -> Plan:
    with stored.naming(origin):
        stored.check_keys(document, ("format", "version", *_StoredPlan.__struct_fields__))
        content = stored.convert(document, _StoredPlan)
        stored.check_keys(content.options, _STORED_OPTIONS, "options")
        if content.fuser not in (None, *FUSERS):
            raise UsageError(f"'fuser' must be null, {' or '.join(FUSERS)}, not {content.fuser!r:.60}.")
        return Plan(
            graph=content.graph,
            options=Options.of(**content.options),
            fp32=_read_reasons(content.fp32, "fp32"),
            exponents=content.rescaled,
            masks=content.masks,
            fp32_arithmetic=_read_reasons(content.fp32_arithmetic, "fp32_arithmetic"),
            rewritten=content.rewritten,
            fuser=content.fuser,
            origin=origin,
        )


def _read_reasons(texts: Mapping[str, str], key: str) -> dict[str, Reason]:
    for name, text in texts.items():
        if text.strip().lower() in FORMATS:  # the user meant to change the node's type
            raise UsageError(
                f"'{key}.{name}' holds a reason, not a type. Delete its line to let the node go to 16 bits."
            )
    return {name: Reason.from_stored(text) for name, text in texts.items()}
