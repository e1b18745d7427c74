"""Settles how a model is verified, from the verdict on its first conversion.

Three things can change, each at most once and all before any search:

1. A costly model is first verified on a few feeds. Unless it is far within the tolerance, it gets all of them.
2. Some models amplify even FP32's last digit. Both models then run without ONNX Runtime's optimisations.
3. If the FP32 original itself misses the tolerance under TF32, the result is verified with TF32 off.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from autocast.base.log import warn
from autocast.emulation.tf32 import uses_tf32
from autocast.ir.graph import Graph
from autocast.verify.judge.baseline import Baseline
from autocast.verify.judge.margin import margin
from autocast.verify.judge.verdict import Verdict
from autocast.verify.judge.wording import describe_finding
from autocast.verify.verifier import Verifier

_HARMLESS_DRIFT = 1 / 4  # of the tolerance
_FAR_BELOW = 0.5  # of the limit, for the confidence bound of the error


class Judged(NamedTuple):
    verifier: Verifier
    verdict: Verdict


class Settled(NamedTuple):
    final: Judged
    by_default: Judged  # with optimisations and TF32, as at any tolerance that the model passes
    holds_below: float  # any larger tolerance than this could settle on another verifier

    @property
    def turns_tf32_off(self) -> bool:
        return self.by_default.verifier.runner.tf32 and not self.final.verifier.runner.tf32


def settle(verifier: Verifier, converted: Graph, will_search: bool = False) -> Settled:
    """Verify a model, and return the verifier that later models should get. A search may add FP32 products."""
    verdict = verifier.verify(converted)
    if verifier.reserve and not verdict.run_failure and verdict.worst.severity > _FAR_BELOW * margin(verdict):
        verifier = Verifier.of(verifier.reference, verifier.reserve, verifier.runner, verifier.criteria)
        verdict = verifier.verify(converted)
    by_default = Judged(verifier, verdict)
    if verdict.passed or verdict.run_failure:
        return Settled(by_default, by_default, math.inf)

    holds_below = math.inf
    drift = verifier.reference.optimiser_drift(verdict.worst_first[0])
    if drift > _HARMLESS_DRIFT * min(verifier.criteria.tolerances.values()):
        warn(
            f"The model amplifies the smallest rounding, as quantized ones do: in FP32, ONNX Runtime's optimisations "
            f"alone move its outputs by {drift:.2g}. A tolerance below that keeps much of it in FP32."
        )
        reference = verifier.reference.without_optimisations()
        verifier = replace(verifier, reference=reference, baseline=Baseline(reference, verifier.indices))
        verdict = verifier.verify(converted)
        holds_below = min(drift / _HARMLESS_DRIFT, by_default.verdict.needed_tolerance)

    has_fp32_products = uses_tf32(converted)
    if verifier.runner.tf32 and not verdict.passed and (will_search or has_fp32_products):
        of_the_original = _verdict_of_tf32(verifier)
        if of_the_original is not None:
            verifier = replace(verifier, runner=verifier.runner.without_tf32())
            verdict = verifier.verify(converted) if has_fp32_products else verdict
            holds_below = min(holds_below, of_the_original.needed_tolerance, by_default.verdict.needed_tolerance)
    return Settled(Judged(verifier, verdict), by_default, holds_below)


def _verdict_of_tf32(verifier: Verifier) -> Verdict | None:
    """Return the FP32 original's verdict with TF32 on, and warn, if TF32 alone makes it fail."""
    original = verifier.reference.graph
    if not uses_tf32(original):
        return None
    verdict = verifier.verify(original)
    if verdict.passed or verdict.run_failure:
        return None
    warn(
        "TF32 must be off to meet the tolerance: set use_tf32=0 on ONNX Runtime's CUDA provider, and give trtexec "
        f"--noTF32. Both use TF32 by default, and with it even in the FP32 original {describe_finding(verdict.worst)}."
    )
    return verdict
