import math
from types import SimpleNamespace

import pytest

from autocast.search.scale import Scale


def scale_of(*pairs):
    """Each pair is a severity on the steering feeds, which also stands for its point, and that on all."""
    scale = Scale(SimpleNamespace(severity=float))
    for on_steering, on_all in pairs:
        scale.add(on_steering, on_all)
    return scale


def test_each_confirmed_point_keeps_its_own_ratio():
    scale = scale_of((8, 2), (1, 1))
    assert [scale.to_all(each) for each in (16, 8, math.sqrt(8), 1, 0.5)] == pytest.approx([4, 2, math.sqrt(2), 1, 0.5])
    assert scale.to_steering(scale.to_all(3)) == pytest.approx(3)


def test_a_fault_or_an_exact_result_gives_no_ratio():
    assert scale_of((math.inf, math.inf), (0, 0)).to_steering(0.7) == 0.7
    assert scale_of((2, math.inf), (3, 1)).to_steering(0.5) == pytest.approx(1.5)
