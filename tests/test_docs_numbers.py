"""Each number that the manual states about behaviour is that of the code."""

import pkgutil
from pathlib import Path

import pytest

WORDS = {2: "two", 3: "three", 4: "four", 6: "six", 8: "eight", 10: "ten", 0.25: "a quarter", 0.5: "half"}
# How the manual writes a number, as steps that a line may name after the constant.
FORMS = {
    "word": WORDS.__getitem__,
    "inverse": lambda number: round(1 / number),
    "rest": lambda number: 1 - number,
    "gain": lambda number: number - 1,
    "negative": lambda number: -number,
    "KiB": lambda number: number >> 10,
    "MiB": lambda number: number >> 20,
    "GiB": lambda number: number >> 30,
    "TiB": lambda number: number >> 40,
    "exponent": lambda number: number.bit_length() - 1,
    "short": lambda number: f"{number:.0e}".replace("e+", "e").replace("e-0", "e-"),
}
# The page, a phrase on it, and the constant.
NUMBERS = """
accuracy | `--tolerance` of {} for FP16 | base.precision:FP16.default_tolerance
accuracy | or {} for BF16 | base.precision:BF16.default_tolerance
accuracy | off by {} times the tolerance | verify.judge.tally:PART_MULTIPLE word
accuracy | far below {} in a probability | verify.judge.signal:BOUNDED_FLOOR
accuracy | not given is {} | verify.judge.criteria:_POLYGRAPHY_DEFAULT short
applications | spread of about {} more | recorder.calls:SPREAD
applications | the {} with the highest | recorder.calls:_CALLS_AT_AN_OUTPUTS_END word
applications | the first {} float outputs | recorder.calls:_MOST_OUTPUTS_WITH_EXTREMES word
applications | takes at most {} MiB | recorder.calls:MOST_BYTES_OF_A_SPREAD MiB
applications | `--steps` tokens ({}) | data.rollouts.rollout:DEFAULT_STEPS
calibration-data | {}: beyond that many | data.layout:_MAX_FEEDS_OF_ONE_ROW
calibration-data | makes {} feeds | data.random:FEEDS
calibration-data | image side {}, | data.random_shapes:IMAGE_SIDE
calibration-data | waveform {:,}, | data.random_shapes:WAVEFORM_LENGTH
calibration-data | else {}. | data.random_shapes:DEFAULT_LENGTH
calibration-data | in one feed | {} GiB | data.feeds:MAX_FEED_BYTES GiB
calibration-data | data file | {} MiB | data.readers.formats:MAX_JSON_BYTES MiB
calibration-data | data file | {} MiB | data.readers.formats:MAX_PROTO_BYTES MiB
calibration-data | may claim | {} TiB | data.readers.npy:MAX_ARRAY_BYTES TiB
calibration-data | a header of {:,} bytes | data.readers.npy:MAX_HEADER_BYTES
calibration-data | nested subgraphs | {} | | ir.wire:MAX_SUBGRAPH_DEPTH
calibration-data | 2^{} elements | transforms.prepare.normalize:MAX_DENSE_ELEMENTS exponent
calibration-data | a job file | {} MiB; | base.stored:MAX_BYTES MiB
calibration-data | ; {} MiB | batch.jobs:MAX_BYTES MiB
design | unless it is under {} kB | ir.weights:SMALLEST_ON_DISK KiB
formats | The first {} of those | flows.applications.compare:_MOST_LISTED
formats | The worst {} | report.verification:_MOST_FINDINGS
formats | up to {} plans | search.choices:_MOST_CHOICES word
formats | `autocast-plan` | {} | | plan:VERSION
formats | `autocast-statistics` | {} | | calibration.statistics:VERSION
formats | `autocast-report` | {} | | report.report:VERSION
formats | `autocast-recording` | {} | | recorder.index:VERSION
formats | `autocast-batch` | {} | | batch.summary:VERSION
formats | of its `files` | {} | | flows.folders.writing:_MANIFEST_VERSION
formats | `version` is optional | {} | | batch.jobs:VERSION
gpu-and-batch | {:g} seconds | runtime.cluster:PATIENCE_SECONDS
onnx-runtime | worth {} or more | report.summary:_MUCH gain word
reference | `--tolerance` | {}; | base.precision:FP16.default_tolerance
reference | `--state` | {} | | data.rollouts.rollout:DEFAULT_STEPS
reference | rises to {0[0]}, {0[1]} or {0[2]} | transforms.prepare.opset:_MILESTONES
reference | rises to {} for a | transforms.prepare.steps:_FIRST_OPSET_WITH_GELU
reference | a model of over {} GiB | ir.weights:_LARGE_MODEL GiB
tensorrt | up to {:,} rows | data.feeds:_LARGEST_BATCH
tensorrt | and {} in a lone one | data.feeds:_LARGEST_LONE_BATCH
verdict | falling to 1/{} | verify.judge.signal:_PIECE_FLOOR inverse
verdict | at least 1/{} of the piece's | verify.judge.signal:_PIECE_FLOOR inverse
verdict | against at least {} each | verify.judge.signal:BOUNDED_FLOOR
verdict | probabilities above {}, | verify.judge.signal:BOUNDED_FLOOR rest
verdict | a value below {:,.0f} | analysis.patterns.masks:MASK_LEVEL
verdict | Its limit is {} times | verify.judge.tally:PART_MULTIPLE word
verdict | fewer than {} values | verify.judge.signal:FEW_VALUES word
verdict | more than {} slices | verify.judge.parts:_MANY_PARTS
verdict | the worst {:.0%} are let off | verify.judge.parts:_SHARE_OF_PARTS rest
verdict | the {} highest probabilities | verify.judge.parts:_TOP_SCORES
verdict | needs opset {}, | emulation.tapes:_FIRST_OPSET
verdict | and at least {}. If | verify.feed_choice:FEWEST_FEEDS
verdict | would take over {} multiply-adds | verify.feed_choice:_GREAT_WORK short
verdict | or {} GiB of outputs | verify.feed_choice:MOST_STORED_BYTES GiB
verdict | as few as {} first | verify.feed_choice:_FEWEST_FOR_A_FIRST_LOOK
verdict | is below {} the limit | verify.verifier:_FAR_BELOW word
verdict | by {} of the tolerance, autocast warns | verify.verifier:_HARMLESS_DRIFT word
verdict | Beyond {} MiB | verify.gates.large_weights:_MOST_BYTES_TO_READ MiB
verdict | the tolerance and {}. | verify.gates.optimiser:_LEAST_ERROR
verdict | never crossed {} | calibration.coverage:_NEAR_AN_END
verdict | {} feeds are also run | verify.last_checks:_FEEDS_FOR_AN_ESTIMATE word
verdict | priced at {0[0]} and at {0[1]} | analysis.cost.work:_BATCHES
verdict | the gain is under {:.0%} | report.speed:_NEXT_TO_NONE gain
verdict | gains {:.0%} or more | search.search:_WORTH_CONVERTING gain
verdict | up to {} plans | search.choices:_MOST_CHOICES word
verdict | by {} standard errors. That | verify.judge.margin:_STANDARD_ERRORS word
verdict | may cost at most {:.0%} of the time | search.rounds:MOST_COST_OF_A_MARGIN
verdict | less than {} the work | report.assemble:_LITTLE word
verdict | on inputs {} times as large | analysis.numerics.magnitude:HEADROOM word
verdict | up to {} of the work | policy.roles:MOST_WORK_FOR_LENGTHS word
verdict | {:,} steps long | analysis.numerics.lengths:LONG_SEQUENCE
verdict | over {} times its standard deviation | policy.digits:_MOST_DEVIATIONS
verdict | may pass {} ( | base.precision:FP16.exact_integers
verdict | ({} in BF16) | base.precision:BF16.exact_integers
verdict | ({:.0f} in FP16) | base.precision:FP16.mask_limit negative
"""


@pytest.mark.parametrize("line", NUMBERS.strip().splitlines())
def test_a_number_in_the_manual_is_that_of_the_code(line):
    page, _, rest = line.partition(" | ")
    phrase, _, source = rest.rpartition(" | ")
    name, *forms = source.split()
    number = pkgutil.resolve_name(f"autocast.{name}")
    for form in forms:
        number = FORMS[form](number)
    text = (Path(__file__).parents[1] / "docs" / f"{page}.md").read_text(encoding="utf-8")
    assert phrase.format(number) in " ".join(text.split())
