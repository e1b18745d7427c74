"""Says what to use in place of ModelOpt's internal classes, which are not mirrored."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn


def not_mirrored(advice: str) -> Callable[[str], NoReturn]:
    """A module's ``__getattr__``. It raises ``ImportError``, because an import would drop any other's message."""

    def refuse(name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ImportError(f"'{name}' is internal to ModelOpt, and autocast does not mirror it. {advice}")

    return refuse
