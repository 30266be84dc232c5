"""Attention on the stand-in's RDNA chips. It uses every part of an atom, and only it makes operands of accumulators."""

import pytest
from attention_support import check, operands
from support import chip


@pytest.mark.full
@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])
def test_both_passes(arch):
    check((chip(arch), "portable"), operands(queries=70, keys=136), causal=True)
