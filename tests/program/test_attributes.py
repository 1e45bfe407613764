"""A float setting is the same float32 however it is spelled."""

import numpy as np
import pytest

from enginecheck.program import Rope
from enginecheck.program.attributes import Routing, Temperature

ODD = 2**24 + 1  # the first whole number that float32 rounds


@pytest.mark.parametrize("spelled", [ODD, float(ODD), np.int64(ODD), np.float32(ODD), np.float64(ODD)])
def test_every_float_field_is_rounded(spelled):
    rope = Rope(
        8, spelled, factor=spelled, magnitude=spelled, band=[spelled], short=np.array([spelled]), long=(spelled,)
    )
    routing = Routing(2, eps=spelled, scale=spelled)
    values = [rope.theta, rope.factor, rope.magnitude, *rope.band, *rope.short, *rope.long]
    values += [routing.eps, routing.scale, Temperature(spelled, 8).beta]
    assert [(type(each), each) for each in values] == [(float, 2**24)] * 9
    assert hash(rope) == hash(Rope(8, 2**24, False, "none", 2**24, 0, (2**24,), (2**24,), (2**24,), None, 2**24))


def test_whole_number_fields_are_not_rounded():
    assert (Rope(8, original=ODD).original, Temperature(0.1, ODD).length) == (ODD, ODD)


def test_a_number_beyond_float32_is_infinite():
    assert Rope(8, 10**40).theta == Rope(8, 10**400).theta == np.inf
