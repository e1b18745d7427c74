"""Every rule, in order of precedence: a node's reason is that of the first rule that pins it."""

from autocast.decide import divisors, limits, roles, wishes
from autocast.decide.facts import Rule

RULES: tuple[Rule, ...] = (
    wishes.excluded,
    wishes.deep_reductions,
    limits.quantization_scales,
    divisors.variances,
    divisors.guards,
    roles.running_sums,
    roles.exact_values,
    roles.lengths,
    limits.too_large,
    limits.too_small,
    limits.unobserved,
)
