"""The criteria: what counts as error, and how much of it is allowed."""

from __future__ import annotations

from dataclasses import dataclass

from autocast.options import Options
from autocast.verify.verdict import Verdict


@dataclass(frozen=True)
class Criteria:
    tolerance: float

    @staticmethod
    def of(options: Options) -> Criteria:
        return Criteria(options.tolerance or options.precision.default_tolerance)

    def accept(self, verdict: Verdict) -> bool:
        return verdict.needed_tolerance <= self.tolerance
