import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autocast.config import Options
from autocast.measure import Request, run_original
from autocast.passes.apply import apply
from autocast.passes.normalize import load_graph
from autocast.plan import Plan
from autocast.rules.planner import Planner
from autocast.search.attribution import Sources
from autocast.verify.verdict import Criteria
from tests.cases import flow, numeric, structure  # noqa: F401  (importing a theme registers its cases)
from tests.cases.kit import CASES
from tests.support.models import dense, rows


def example(name):
    return (dense(64), rows(4, 64)) if name == "large weights" else (CASES[name]().model, CASES[name]().calibration)


@pytest.mark.parametrize(("low", "gpu"), [("fp16", "t4"), ("bf16", "t4"), ("bf16", "a100")])
@pytest.mark.parametrize(
    "name", ["large weights", "rms_norm_overflow", "fully_masked_row", "residual_stream_overflow", "loop_accumulates"]
)
@settings(max_examples=3)
@given(choices=st.randoms(use_true_random=False))
def test_a_trial_has_the_error_of_the_conversion_that_it_stands_for(name, low, gpu, choices):
    model, data = example(name)
    graph, options = load_graph(model), Options.of(low_precision_type=low, target="tensorrt", gpu=gpu)
    evidence = run_original(Request(graph, options, "original", "converted", data), Criteria.of(options, graph))
    planner, verifier = Planner(graph, Plan(graph.fingerprint, options, {}), evidence.statistics), evidence.verifier
    plan = planner.plan()
    groups = [group for group in planner.groups if choices.random() < 0.7]
    low_nodes = {node for group in groups for node in group} & set(planner.low_nodes(plan))

    verified = verifier.verify(apply(graph, planner.with_only(plan, low_nodes)).converted)
    sources = Sources(planner, plan, verifier)
    on = [source for kind in sources.kinds for source in kind if not low_nodes.isdisjoint(source.nodes)]
    with sources.trials(verifier, verifier.indices, step=int) as trial:
        # The noise of FP16 sums is drawn from the inputs' bits, which a 16-bit interface changes.
        scatter = 0.3 if low == "fp16" else 0.02
        assert trial(on).needed_tolerance == pytest.approx(verified.needed_tolerance, rel=scatter, abs=1e-6)
