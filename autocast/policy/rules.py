"""Every rule, in order of precedence: a node's reason is that of the first rule that pins it."""

from autocast.policy import digits, limits, quantization, roles
from autocast.policy.pins import Rule

RULES: tuple[Rule, ...] = (
    quantization.scales,
    quantization.integer_sums,
    quantization.implied_ranges,
    roles.running_sums,
    roles.exact_values,
    roles.lengths,
    roles.whole_numbers,
    digits.positions,
    limits.too_large,
    digits.near_poles,
    digits.standardizations,
    digits.batch_norms,
    digits.flat_inputs,
    digits.cancellations,
    limits.large_means,
    limits.possible_overflows,
    limits.too_small,
    limits.unobserved,
)
