"""The schema of a report, and the migration of older reports.

Each class is a JSON object, and each field is one of its keys. ``docs/formats.md`` says what the keys mean.

A field has a default only if some release did not write it. ``parse`` fills in those defaults and migrates version 1,
so the summary and the HTML page always get a whole record.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Generic, TypeVar, cast

from msgspec import Meta, Struct

from autocast import stored
from autocast.plan import Reason

VERSION = 2
T = TypeVar("T")


class Change(Struct, Generic[T]):
    """A figure of the original, and the same figure of the converted model."""

    before: T
    after: T


# The estimated speed.


class Gain(Struct):
    runtime: str
    estimated_speedup: float


class TargetGain(Gain):
    target: str


class Speed(Gain):
    device: str
    estimated_seconds: Change[float]
    launch_share: float
    kernels: Change[int]
    activation_bytes: Change[float]
    batch_size: int | None = None
    gain_if_fused: float = 1.0


class ReasonCost(Struct):
    heading: str
    nodes: int
    cost: float | None  # None in a report of version 1
    work: float
    lift: str | None  # how the user can override this reason


class ChoiceRow(Struct):
    tolerance: float
    error: float
    is_verified: bool
    is_chosen: bool
    low_share: float | None
    weight_bytes: int
    speed: list[Gain]


# The measurements behind a verdict.


class FindingRow(Struct):
    view: str
    subject: str
    error: float
    limit: float
    detail: str
    severity: float


class OutputRow(Struct):
    name: str
    error: float
    worst_error: float
    worst_feed: int
    worst_sample: str
    fault: str | None
    cosine_similarity: float | None
    top1_agreement: float | None
    tolerance: float = 0.0


class DecisionRow(Struct):
    node: str
    flipped: int
    total: int
    input_error: float


class FeedRow(Struct):
    feed: int
    source: str
    error: float


class FirstDivergence(Struct):
    tensor: str
    node: str
    op_type: str
    overflows: bool
    error: float
    peak: float
    iteration: int = 0


class Verification(Struct):
    method: str
    reference: str
    random_inputs: bool
    needed_tolerance: float
    outputs: list[OutputRow]
    decisions: list[DecisionRow]
    feeds: list[FeedRow]
    divergence: FirstDivergence | None
    accumulation: str | None = "fp32"
    tf32: bool = False
    measured_seconds: Change[float] | None = None
    total_feeds: int = 0
    repeats: int = 0
    metric: str | None = None
    reachable_tolerance: float = 0.0
    run_failure: str | None = None
    not_loaded: str | None = None
    findings: list[FindingRow] = []
    doubts: list[FindingRow] = []  # the accuracy warnings
    state: list[dict[str, str]] = []
    longest_run: int | None = None


# The converted model.


class FormatLimits(Struct):
    name: str
    largest: float
    smallest_normal: float


class Totals(Struct):
    low_share: float | None
    multiply_adds: float
    casts: int
    weight_bytes: Change[int]
    opset: Change[int]
    inputs: dict[str, str | None]
    outputs: dict[str, str | None]
    fp32_arithmetic_share: float = 0.0


class Calibration(Struct):
    feeds: int
    samples: int
    random_inputs: bool
    unobserved: list[str]
    unexercised: list[str] = []


class Rescaling(Struct):
    tensors: dict[str, int]
    weights: dict[str, int]


class EngineBuild(Struct):
    builder: str
    builds: bool
    refusal: str | None
    original_builds: bool | None
    kernels: int | None
    fused_attention: int | None


class NodeRow(Struct):
    name: str
    op_type: str
    precision: str
    reason: str | None
    work: float
    inputs: dict[str, list[float]]
    outputs: dict[str, list[float]]
    fp32_arithmetic: str | None = None


# The four kinds of report.


class Record(Struct, kw_only=True, tag_field="kind"):
    """The keys that every kind of report has."""

    format: str = "autocast-report"
    version: int = VERSION
    original: str
    converted: str
    passed: bool | None
    error: float | None
    tolerance: float
    warnings: list[str]


class ModelRecord(Record, kw_only=True):
    """The report of one model."""

    not_verified: str | None
    speed: list[Speed] = []
    verification: Verification | None
    build: EngineBuild | None = None
    trtexec: str | None
    trtexec_note: str | None = None
    format_limits: FormatLimits
    options: dict[str, Any]
    versions: dict[str, str]
    totals: Totals
    calibration: Calibration | None
    rescaling: Rescaling | None
    renamed: dict[str, str] = {}
    masks: list[str]
    fuser: str | None = None
    choices: list[ChoiceRow] = []
    other_targets: list[TargetGain] = []
    reasons: list[ReasonCost] = []
    nodes: list[NodeRow]

    def __post_init__(self) -> None:
        if self.passed is not None and (self.error is None or self.verification is None):
            raise ValueError("a verdict needs its 'error' and its 'verification'")


class ConversionRecord(ModelRecord, tag="conversion"):
    pass


class ComparisonRecord(ModelRecord, tag="comparison"):
    pass


class PartRow(Struct):
    name: str
    borrowed_from: str | None
    report: ConversionRecord | ComparisonRecord
    calls: int = 0


class FolderRecord(Record, kw_only=True, tag="folder"):
    not_verified: str | None
    speed: list[Gain] = []
    links: list[dict[str, str]]
    parts: Annotated[list[PartRow], Meta(min_length=1)]


class DifferingLine(Struct):
    line: int
    original: str | None
    converted: str | None


class FirstParting(Struct):
    model: str
    call: int
    what: str


class NearTie(Struct):
    model: str
    call: int
    output: str
    margin: float


class ApplicationRecord(Record, kw_only=True, tag="application"):
    command: list[str]
    method: str
    failure: str | None
    lines: int
    differing_lines: int
    differences: list[DifferingLine]
    first_parting: FirstParting | None
    near_ties: list[NearTie] = []
    calls: dict[str, int]


AnyRecord = ConversionRecord | ComparisonRecord | FolderRecord | ApplicationRecord


def parse(document: Mapping[str, Any]) -> AnyRecord:
    """Return the record of a report of any version, or raise a ``UsageError`` that names the wrong key."""
    record = stored.convert(document, cast(type[AnyRecord], AnyRecord))
    if record.version == 1 and isinstance(record, ModelRecord):
        _migrate_version_1(record)
    return record


def _migrate_version_1(record: ModelRecord) -> None:
    """Derive the keys that version 2 added from those that version 1 has."""
    headings = Counter(Reason.from_stored(node.reason).heading for node in record.nodes if node.reason)
    record.reasons = [ReasonCost(heading, count, cost=None, work=0.0, lift=None) for heading, count in headings.items()]
    if checked := record.verification:
        checked.total_feeds = record.calibration.feeds if record.calibration else len(checked.feeds)
        checked.reachable_tolerance = checked.needed_tolerance
        for output in checked.outputs:
            output.tolerance = record.tolerance
