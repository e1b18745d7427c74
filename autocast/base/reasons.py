"""Why a node is FP32. Plans and reports store a reason as ``heading: detail``."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum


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
