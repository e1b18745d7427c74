"""Says what to use in place of ModelOpt's internal classes, which are not mirrored."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NoReturn


def not_mirrored(names: str, advice: str) -> Callable[[str], NoReturn]:
    """A module's ``__getattr__``, for ModelOpt's ``names``. An import shows only an ``ImportError``'s text."""

    def refuse(name: str) -> NoReturn:
        if not re.fullmatch(names, name):
            raise AttributeError(name)
        raise ImportError(f"'{name}' is internal to ModelOpt, and autocast does not mirror it. {advice}")

    return refuse
