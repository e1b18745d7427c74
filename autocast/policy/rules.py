"""Every rule, in order of precedence: a node's reason is that of the first rule that pins it."""

from autocast.policy import divisors, growth, limits, quantization, roles
from autocast.policy.pins import Rule

RULES: tuple[Rule, ...] = (
    quantization.scales,
    quantization.integer_sums,
    quantization.implied_ranges,
    divisors.variances,
    divisors.guards,
    divisors.standardizations,
    divisors.batch_norms,
    roles.running_sums,
    roles.exact_values,
    roles.lengths,
    roles.whole_numbers,
    roles.log_probabilities,
    growth.positions,
    growth.long_sums,
    growth.large_means,
    limits.too_large,
    growth.possible_overflows,
    growth.growing_products,
    growth.cancelling_sums,
    growth.shrinking_inverses,
    growth.shrinking_products,
    growth.flat_inputs,
    limits.too_small,
    limits.unobserved,
)
