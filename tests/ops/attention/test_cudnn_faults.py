"""The cuDNN versions and graphs that are left to portable. These checks need neither cuDNN nor a GPU."""

import numpy as np
import pytest
from attention_support import operands

from gpurt.ops.attention import cudnn_faults
from gpurt.ops.attention.problem import describe, describe_backward

MASK = {"mask": np.ones((70, 70), bool)}
END = {"causal": "bottom_right"}


def refusal(version, arch, sizes, options, backward):
    q, k, v, dout = operands(**sizes)
    stats = np.zeros(q.shape[:3], np.float32)
    problem, _ = describe_backward(dout, q, k, v, dout, stats, **options) if backward else describe(q, k, v, **options)
    return cudnn_faults.refusal(problem, tuple(map(int, version.split("."))), arch)


@pytest.mark.parametrize(
    ("sizes", "options", "backward", "reason", "refused", "served"),
    [
        ({}, {}, True, "9.13 or later", ["9.12.0 sm_90a", "9.14.0 sm_80"], ["9.13.0 sm_90a", "9.14.1 sm_80"]),
        (
            {"queries": 1},
            {},
            False,
            "one query",
            ["9.19.0 sm_100", "9.25.0 sm_103", "9.24.0 sm_110"],
            ["9.18.1 sm_100", "9.24.1 sm_100", "9.25.1 sm_100", "9.19.0 sm_90a", "9.19.0 sm_120"],
        ),
        ({"queries": 1}, {"causal": True}, False, "grouped heads", ["9.18.1 sm_80"], ["9.19.0 sm_80"]),
        ({"value": 256}, {}, False, "values of over", ["9.23.1 sm_100"], ["9.29.0 sm_100", "9.23.1 sm_90a"]),
        ({"head": 256}, {}, True, "over 128", ["9.19.0 sm_80", "9.19.0 sm_100", "9.19.0 sm_120"], ["9.19.0 sm_90a"]),
        ({"head": 192, "value": 128}, {}, True, "over 128", ["9.19.0 sm_89"], ["9.19.0 sm_100"]),
        ({"head": 256}, {}, False, "", [], ["9.19.0 sm_80"]),
        ({}, END | MASK, False, "a mask or dropout", ["9.19.0 sm_90a"], []),
        ({}, END | {"dropout": 0.5, "seed": 0}, True, "a mask or dropout", ["9.19.0 sm_90a"], []),
        ({}, {"causal": True} | MASK, False, "", [], ["9.19.0 sm_90a"]),
        ({"keys": 69}, END, False, "more queries", ["9.19.0 sm_90a"], []),
        ({"keys": 69}, {"window": (5, None)}, True, "more queries", ["9.19.0 sm_90a"], []),
        ({"keys": 69}, {"causal": True}, True, "", [], ["9.19.0 sm_90a"]),
        ({}, END | {"window": (5, 0)}, True, "", [], ["9.19.0 sm_90a"]),
    ],
)
def test_what_is_refused_and_its_neighbours(sizes, options, backward, reason, refused, served):
    for each in refused:
        assert reason in refusal(*each.split(), sizes, options, backward), each
    for each in served:
        assert refusal(*each.split(), sizes, options, backward) is None, each
