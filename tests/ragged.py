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


def assert_matches(got, expected, k):
    """Element by element: one rounding to the output's type, plus float32's error over ``k`` unit terms."""
    rounding = float(ml_dtypes.finfo(got.dtype).eps) / 2
    np.testing.assert_allclose(
        got.astype(np.float64), expected, rtol=rounding * 1.01, atol=4e-7 * (k + 8), equal_nan=False
    )
    assert (got[expected == 0] == 0).all()
