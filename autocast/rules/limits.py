"""Rules that keep a node in FP32 if one of its tensors does not fit the range of the 16-bit format.

FP16 holds magnitudes up to 65,504, and keeps all its 11 bits only down to 6.1e-5. BF16 has the range of FP32, so these
rules rarely affect it. Most compare a tensor's range with those limits, and pin both the node that writes the tensor
and the nodes that read it. ``possible_overflows`` and ``large_means`` also allow for inputs that calibration never saw.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from autocast.calibration.statistics import scores_name
from autocast.graph.constraints import signature_of
from autocast.graph.dataflow import downstream, unlabelled, upstream
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import BIAS, QUANTIZING, SCALE, WEIGHT, Effect
from autocast.graph.ranges import HEADROOM
from autocast.graph.state import accumulators
from autocast.graph.work import reduced_axes
from autocast.plan import Heading
from autocast.rules.facts import Facts, Pin
from autocast.rules.magnitude import LARGE_IMAGE, Extrapolation, Peak, sums_a_free_axis

_USUAL_MEAN = 16  # the magnitude assumed for a mean that was not measured
_MAX_FACTORS = 3  # at most this many factors of a product are assumed to be large at the same time


def too_large(facts: Facts) -> Iterator[Pin]:
    """Pin the nodes around a tensor that exceeded its limit in calibration, or that held NaN."""
    for node, value in facts.convertible_operands():
        if is_too_large(facts, value):
            peak = facts.ranges[value].peak
            yield Pin(node, Heading.TOO_LARGE, f"'{value}' reaches {peak:.3g}, above {_limit(facts, value):.5g}")
        elif value in facts.ranges and facts.ranges[value].nan:
            yield Pin(node, Heading.RANGE_UNKNOWN, f"'{value}' holds NaN in the original")


def large_scores(facts: Facts) -> Iterator[Pin]:
    """Pin a fused attention node whose scores would keep a MatMul in FP32, if they were a tensor of the graph."""
    for node in facts.constraints:
        seen = facts.inner_ranges.get(scores_name(node))
        if seen is None or facts.target.stores_only:
            continue
        if seen.peak > facts.activation_limit:
            yield Pin(node, Heading.TOO_LARGE, f"its scores reach {seen.peak:.3g}, above {facts.activation_limit:.5g}")
        elif seen.response and facts.options.data_max is None and not facts.graph.is_foldable(node.inputs[WEIGHT]):
            growth = min(seen.response.to_larger, HEADROOM**_MAX_FACTORS)
            if seen.peak * growth > facts.options.precision.largest:
                yield Pin(node, Heading.TOO_LARGE, f"its scores may overflow on inputs {HEADROOM} times as large")


def possible_overflows(facts: Facts) -> Iterator[Pin]:
    """Pin the nodes around a tensor that would overflow on larger or longer inputs.

    There are two sources of evidence: the ``Extrapolation`` over the graph, and the peak that calibration measured on a
    feed with larger inputs. A user who sets ``--data_max`` replaces this rule with that limit.
    """
    if facts.options.data_max is not None:
        return
    graph, largest = facts.graph, facts.options.precision.largest
    totals = [total.state for total in accumulators(graph, facts.states)]
    peaks = Extrapolation(graph, facts.ranges, facts.work, largest).peaks(totals)
    for value, seen in facts.ranges.items():
        if seen.response is not None and not (value in peaks and peaks[value].magnitude > largest):
            growth = min(seen.response.to_larger, HEADROOM**_MAX_FACTORS)
            peaks[value] = Peak(seen.peak * growth, f"inputs {HEADROOM} times as large", is_speculative=True)
    overflowing = {value for value, peak in peaks.items() if peak.magnitude > largest}

    # A speculative overflow does not justify FP32 for a MatMul or Conv with weights. Such a node then rounds its
    # operands anyway, so FP32 would gain nothing for the overflowing nodes before it either.
    speculative = {value for value in overflowing if peaks[value].is_speculative}
    weighted = [node for node in graph.nodes if node.is_compute_bound and any(map(graph.is_foldable, node.inputs))]
    operands = unlabelled(value for node in weighted for value in node.inputs if value in speculative)
    spared = {*weighted, *upstream(graph, operands, lambda node: not speculative.isdisjoint(node.outputs)).nodes}
    for node, value in facts.convertible_operands():
        is_spared = value in speculative and node in spared
        if value in overflowing and not is_spared and not _may_overflow_harmlessly(facts, value):
            yield Pin(node, Heading.TOO_LARGE, f"on other data '{value}' may overflow, through {peaks[value].cause}")


def large_means(facts: Facts) -> Iterator[Pin]:
    """Pin a mean whose sum or number of terms may overflow, although the mean itself fits.

    The CUDA provider of ONNX Runtime 1.32 stores the sum and the count of a ReduceMean in FP16, and the WebGPU provider
    does so for the average pools too. A mean over 512 x 512 pixels then gives zero or NaN:
    https://github.com/microsoft/onnxconverter-common/issues/323
    """
    precision = facts.options.precision
    for node in facts.constraints:
        if node.effect is not Effect.AVERAGE:
            continue
        is_free = _averages_a_free_axis(facts.graph, node)
        terms = LARGE_IMAGE if is_free else facts.work.depth(node) or 1
        mean = facts.ranges.get(node.outputs[0])
        largest_term = _USUAL_MEAN if mean is None else mean.peak * HEADROOM
        if terms * max(largest_term, 1) > precision.largest:
            count = "a number of values that depends on the input" if is_free else f"{terms:,.0f} values"
            detail = f"it averages {count}, and their sum or count may not fit {precision.label}"
            yield Pin(node, Heading.RUNNING_SUM, detail)


def too_small(facts: Facts) -> Iterator[Pin]:
    """Pin the nodes around a tensor that lies so far into the subnormal numbers that it loses over four bits.

    Both the mean magnitude and the peak must be small, because a sparse tensor has a small mean but loses nothing. A
    tiny bias or norm statistic is allowed, since it vanishes beside the node's result anyway.
    """
    precision = facts.options.precision
    normal = precision.smallest_normal
    for node, value in facts.convertible_operands():
        seen = facts.ranges.get(value)
        if seen is None or not (0 < seen.mean < normal / 16 and seen.peak < normal * 16):
            continue
        is_side_term = node.effect in (Effect.LINEAR, Effect.NORMALIZE) and value in node.inputs[BIAS:]
        is_scale = node.effect in QUANTIZING and value == node.input(SCALE) and facts.graph.is_foldable(value)
        if not is_side_term and not is_scale:  # `quantization.scales` judges a scale
            detail = f"'{value}' is about {seen.mean:.2g}, where {precision.label} has few digits"
            yield Pin(node, Heading.TOO_SMALL, detail)


def unobserved(facts: Facts) -> Iterator[Pin]:
    """Pin the nodes around a tensor of unknown range: it was always empty, or lies in a branch that was never taken.

    No data can reach the tensors after a plugin that cannot run here, so those are converted as they are without data.
    """
    if not facts.is_measured or facts.options.data_max == math.inf:
        return
    graph = facts.graph
    plugins = [node for node in graph.nodes if node.scope == 0 and _is_plugin(graph, node)]
    never_given = [value for node in plugins for value in graph.fp32_among(node.outputs) if value not in facts.ranges]
    after_plugins = downstream(graph, unlabelled(never_given), lambda _: True).values
    for node, value in facts.convertible_operands():
        if value not in facts.ranges and value not in after_plugins:
            yield Pin(node, Heading.RANGE_UNKNOWN, f"calibration never saw a value in '{value}'")


def _is_plugin(graph: Graph, node: Node) -> bool:
    schema = None if node.is_boundary else signature_of(graph, node)
    return not node.is_boundary and node.effect is Effect.OTHER and (schema is None or not schema.standard)


def is_too_large(facts: Facts, value: str) -> bool:
    """Whether the tensor exceeded its limit. A harmless overflow is allowed, unless the user set ``--data_max``."""
    seen = facts.ranges.get(value)
    if seen is None or seen.peak <= _limit(facts, value):
        return False
    return facts.options.data_max is not None or not _may_overflow_harmlessly(facts, value)


def _limit(facts: Facts, value: str) -> float:
    """Return the largest magnitude allowed. A weight never changes, so unlike an activation it needs no headroom."""
    if facts.graph.is_weight(value):
        return facts.options.init_max or facts.options.precision.largest
    return facts.activation_limit


def _may_overflow_harmlessly(facts: Facts, value: str) -> bool:
    """Whether infinity has the same effect on the tensor's consumers as the format's largest number."""
    return facts.saturation_points.get(value, math.inf) <= facts.options.precision.largest


def _averages_a_free_axis(graph: Graph, mean: Node) -> bool:
    if mean.op == "AveragePool":
        return False
    shape = graph.shape(mean.inputs[0])
    if mean.op == "GlobalAveragePool":
        return shape is None or not all(isinstance(size, int) for size in shape[2:])
    if shape is None and reduced_axes(graph, mean) == [-1]:
        return False  # shape inference failed, but a mean over the last axis is most likely a norm over features
    return sums_a_free_axis(graph, mean)
