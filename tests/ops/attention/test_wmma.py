"""Attention on the stand-in's RDNA chips. It uses every part of an atom, and only it makes operands of accumulators."""

import pytest
from attending import check, operands

import gpurt as rt


@pytest.mark.full
@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("device", ["hip:1", "hip:5"], ids=["gfx1100", "gfx1201"])
def test_both_passes(device):
    check((rt.device(device), "portable"), operands(queries=70, keys=136), causal=True)
