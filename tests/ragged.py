"""A float64 reference for ragged dot that shares nothing with gpurt's."""

import ml_dtypes
import numpy as np


def reference(lhs, rhs, sizes, bias=None):
    ends = np.cumsum([min(max(int(size), 0), len(lhs)) for size in sizes])
    group_of_row = np.searchsorted(ends, np.arange(len(lhs)), side="right")
    out = np.zeros((len(lhs), rhs.shape[2]))
    for group in np.unique(group_of_row[group_of_row < len(sizes)]):
        rows = group_of_row == group
        out[rows] = lhs[rows].astype(np.float64) @ rhs[group].astype(np.float64)
        if bias is not None:
            out[rows] += bias[group].astype(np.float64)
    return out


def gradient_reference(lhs, rhs, sizes):
    ends = np.cumsum([min(max(int(size), 0), len(rhs)) for size in sizes])
    group_of_k = np.searchsorted(ends, np.arange(len(rhs)), side="right")
    out = np.zeros((len(sizes), len(lhs), rhs.shape[1]))
    for group in np.unique(group_of_k[group_of_k < len(sizes)]):
        mine = group_of_k == group
        out[group] = lhs[:, mine].astype(np.float64) @ rhs[mine].astype(np.float64)
    return out


def unless_hopper(runner):
    """For problems that hopper leaves to the next implementation."""
    return runner[0], None if runner[1] == "hopper" else runner[1]


def assert_matches(got, expected, k):
    """Element by element: one rounding to the output's type, plus float32's error over ``k`` unit terms."""
    rounding = float(ml_dtypes.finfo(got.dtype).eps) / 2
    np.testing.assert_allclose(
        got.astype(np.float64), expected, rtol=rounding * 1.01, atol=4e-7 * (k + 8), equal_nan=False
    )
    assert (got[expected == 0] == 0).all()
