"""Fill values: the infinities and masks in an output, which would swamp the signal in any norm."""

from __future__ import annotations

import math

import numpy as np

from autocast.ir.weights import Array

_SMALLEST_FILL_EXPONENT = 6  # a fill value is at least 64 in size
_EMPTY_OCTAVES = 2  # and lies this far above all real values
_SAMPLE = 1 << 12
_USUAL_MASK = -9000  # exporters' masks are -10,000 or lower, plus a score
_LONGEST_RECORD, _FEWEST_RECORDS = 8, 4


def fill_threshold(values: Array) -> float | None:
    """The magnitude from which values are fills. It is infinite if only inf and NaN are; ``None`` if nothing is."""
    if not values.size:
        return None
    peak = float(np.maximum(np.abs(values.min()), np.abs(values.max())))
    if peak < 2**_SMALLEST_FILL_EXPONENT or (math.isfinite(peak) and _has_no_gap_below(peak, values)):
        return None
    finite = values[np.isfinite(values)]
    for threshold in _gaps(finite):
        large = finite[np.abs(finite) >= threshold]
        # Masks are negative, though scores may have been added to them. Other fills repeat one value.
        is_mask = large.max() < 0 and not (large.min() > _USUAL_MASK and _are_fields(np.abs(values) >= threshold))
        if is_mask or (large.size > 1 and large.min() == large.max()):
            return threshold
    return None if finite.size == values.size else math.inf


def real_values(values: Array, threshold: float | None) -> Array | None:
    """Marks the elements that are not fills; ``None`` if all are real."""
    if threshold is None:
        return None
    marked: Array = np.asarray(np.abs(values) < threshold)
    return marked


def _are_fields(marked: Array) -> bool:
    """Whether the marks are the same entries of every short record, as a longitude is. A mask moves about."""
    if not marked.ndim or marked.shape[-1] > _LONGEST_RECORD:
        return False
    records = marked.reshape(-1, marked.shape[-1])
    is_telling = len(records) >= _FEWEST_RECORDS or marked.shape[-1] <= 2  # nobody masks one of two
    return is_telling and bool((records == records[0]).all())


def _has_no_gap_below(peak: float, values: Array) -> bool:
    """A quick test on a sample, which settles most large outputs. It errs only towards the full test."""
    sample = values.reshape(-1)[:: max(values.size // _SAMPLE, 1)]
    return not _gaps(np.append(sample, peak))


def _gaps(values: Array) -> list[float]:
    """The lower edges of the groups of magnitudes that lie well above all smaller ones, lowest first."""
    exponents = np.frexp(values[values != 0])[1] - 1
    if not exponents.size:
        return []
    lowest = int(exponents.min())
    octaves = np.flatnonzero(np.bincount(exponents - lowest)) + lowest
    after_gap = octaves[1:][np.diff(octaves) > _EMPTY_OCTAVES]
    return [2.0 ** int(octave) for octave in after_gap if octave >= _SMALLEST_FILL_EXPONENT]
