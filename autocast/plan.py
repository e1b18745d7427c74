"""A plan: every decision of a conversion, and nothing that depends on the weights' values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from autocast.base import stored
from autocast.base.errors import UsageError
from autocast.base.files import AnyPath
from autocast.options import Options

VERSION = 1
MAX_EXPONENT = 60

# The options that the rewrite reads. A plan carries them, and the tolerance that it was made for.
SHAPING = (
    "low_precision_type",
    "keep_io_types",
    "target",
    "opset",
    "external_data",
    "init_conversion_max_bytes",
    "trt_plugins_precision",
    "tensor_block_dict",
)
# The options whose whole effect is the list of FP32 nodes.
SELECTING = (
    "nodes_to_exclude",
    "nodes_to_include",
    "op_types_to_exclude",
    "op_types_to_include",
    "custom_rule",
    "data_max",
    "init_max",
    "max_depth_of_reduction",
    "no_rescale",
)
_CARRIED = (*SHAPING, "tolerance")


@dataclass(frozen=True)
class Plan:
    """Replays a conversion. Only ``save``, ``load`` and ``to_dict`` are public."""

    graph: str  # a fingerprint of the graph's structure
    options: Options
    fp32: Mapping[str, str]  # node -> reason; every other node that can be low is low
    exponents: Mapping[str, int] = field(default_factory=dict)  # tensor -> k, held as its value / 2^k
    masks: tuple[str, ...] = ()  # constants that are clamped
    origin: str = field(default="the plan", compare=False)

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = stored.strict(
            {
                **stored.header("plan", VERSION),
                "graph": self.graph,
                "options": {name: getattr(self.options, name) for name in _CARRIED},
                "fp32": self.fp32,
                "rescaled": self.exponents,
                "masks": self.masks,
            }
        )
        return document

    def save(self, path: AnyPath) -> None:
        stored.write_json(path, self.to_dict())

    @staticmethod
    def load(path: AnyPath) -> Plan:
        root = stored.read_json(path, "plan", VERSION)
        root.check_keys(("format", "version", "graph", "options", "fp32", "rescaled", "masks"))
        root["options"].check_keys(_CARRIED)
        given = dict(root["options"].value)
        if given.get("tolerance") is not None:
            given["tolerance"] = root["options"]["tolerance"].number()
        try:
            options = Options.of(**given)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from error
        for _, exponent in root["rescaled"].items():
            if abs(exponent.of(int)) > MAX_EXPONENT:
                exponent.refuse(f"must lie between -{MAX_EXPONENT} and {MAX_EXPONENT}.")
        for _, reason in root["fp32"].items():
            if reason.of(str).strip().lower() in ("fp16", "bf16"):
                reason.refuse("holds a reason, not a type. Delete its line to let the node go to 16 bits.")
        masks = tuple(name.of(str) for name in root["masks"].elements())
        return Plan(root["graph"].of(str), options, root["fp32"].value, root["rescaled"].value, masks, str(path))

    def applied_to(self, options: Options) -> Options:
        """The user's options with this plan's laid over them. A contradiction is refused."""
        defaults = Options()
        carried = {name: getattr(self.options, name) for name in SHAPING}
        carried["external_data"] |= options.external_data
        for name in (*SHAPING, *SELECTING):
            if getattr(options, name) not in (getattr(defaults, name), carried.get(name)):
                raise UsageError(
                    f"--{name} contradicts {self.origin}, which already holds that decision. "
                    "Drop the flag, or edit the plan."
                )
        return replace(options, **carried, tolerance=options.tolerance or self.options.tolerance)
