"""The base of a user's own rule."""

from __future__ import annotations

from abc import ABC, abstractmethod

from onnx import NodeProto

from autocast.errors import not_mirrored

__getattr__ = not_mirrored(
    "NodeClassifier|.+Rule|.+OpTypes",
    "Use nodes_to_exclude, op_types_to_exclude or data_max, or a NodeRuleBase as custom_rule.",
)


class NodeRuleBase(ABC):
    """A base for ``custom_rule``: write ``_check_inner``."""

    @abstractmethod
    def _check_inner(self, node: NodeProto) -> bool:
        """Whether the node must stay in FP32."""

    def check(self, node: NodeProto) -> bool:
        return bool(self._check_inner(node))
