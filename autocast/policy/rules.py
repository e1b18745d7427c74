"""Every rule, in order of precedence: a node's reason is that of the first rule that pins it."""

from autocast.analysis.facts import Rule
from autocast.policy import divisors, growth, limits, overrides, quantization, roles

RULES: tuple[Rule, ...] = (
    overrides.excluded,
    overrides.deep_reductions,
    quantization.scales,
    quantization.integer_sums,
    quantization.spans,
    divisors.variances,
    divisors.guards,
    divisors.standardizations,
    roles.running_sums,
    roles.exact_values,
    roles.lengths,
    roles.log_probabilities,
    growth.positions,
    growth.long_sums,
    limits.too_large,
    growth.dormant_values,
    limits.too_small,
    limits.unobserved,
)
