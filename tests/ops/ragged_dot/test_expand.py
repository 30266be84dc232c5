import numpy as np
import pytest
from ragged import assert_matches, reference
from support import BF16, normal, poisoned

import gpurt as rt

LHS, RHS, BIAS = normal((50, 33), BF16), normal((4, 21, 33), BF16, 1).mT, normal((4, 21), np.float32, 2)


@pytest.mark.parametrize("choice", ["fused", "expand"])
@pytest.mark.parametrize("sizes", [[7, 0, 30, 1], [20, -3, 40, 5]])
def test_the_variable_switches_between_the_two(device, monkeypatch, choice, sizes):
    monkeypatch.setenv("GPURT_RAGGED_DOT", choice)
    lhs, rhs, bias, sizes_there = (rt.asarray(each, device=device) for each in (LHS, RHS, BIAS, sizes))
    assert (rt.plan(rt.ragged_dot, lhs, rhs, sizes_there, bias=bias).impl == "expand") == (choice == "expand")
    out = rt.ragged_dot(lhs, rhs, sizes_there, bias=bias, out=poisoned((50, 21), BF16, device))
    assert_matches(out.numpy(), reference(LHS, RHS, sizes, BIAS), 33)


def test_a_graph_captures_it_only_with_sizes_on_the_host(device):
    lhs, rhs, sizes = (rt.asarray(each, device=device) for each in (LHS, RHS, [7, 0, 30, 1]))
    with device.stream().capture() as graph:
        with pytest.raises(rt.UnsupportedError, match="pass a list, or use fused"):
            rt.ragged_dot(lhs, rhs, sizes, impl="expand")
        out = rt.ragged_dot(lhs, rhs, [7, 0, 30, 1], impl="expand")
    graph.launch()
    assert_matches(out.numpy(), reference(LHS, RHS, [7, 0, 30, 1]), 33)
