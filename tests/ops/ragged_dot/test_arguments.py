import numpy as np
import pytest

import gpurt as rt


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


SQUARE = ones(8, 8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"lhs": ones(4)}, ValueError, r"lhs has shape \(4,\)"),
        ({"lhs": [[1.0]]}, TypeError, "lhs has the type list"),
        ({"rhs": ones(2, 2, 4, 6)}, ValueError, "rhs has shape"),
        ({"rhs": ones(2, 6, 4)}, ValueError, "k = 4 but rhs .* k = 6.*rhs.mT"),
        ({"rhs": ones(2, 4, 6, dtype=np.float16)}, TypeError, "lhs is float32 but rhs is float16"),
        ({"lhs": ones(8, 4, dtype=np.int32)}, TypeError, "lhs is int32; use one of bfloat16"),
        ({"lhs": ones(8, 4, dtype=object)}, TypeError, "lhs: .* not a dtype"),
        ({"lhs": np.broadcast_to(ones(4), (2**31, 4))}, ValueError, "no axis may pass"),
        ({"lhs": rt.zeros((8, 4), "float32", "cpu:1")}, ValueError, "lhs is on cpu:1 but rhs is on cpu"),
        ({"group_sizes": [8]}, ValueError, "rhs has 2 groups but group_sizes has 1 entries"),
        ({"group_sizes": [9, -1]}, ValueError, r"group_sizes\[1\] is -1"),
        ({"group_sizes": np.array([4, 5])}, ValueError, "add up to 9, but lhs has only 8 rows"),
        ({"group_sizes": np.array([2**63, 2**63], np.uint64)}, ValueError, "add up to"),
        ({"group_sizes": [2**70, 0]}, ValueError, "add up to"),
        ({"group_sizes": [4.0, 4.0]}, TypeError, "must hold integers"),
        ({"group_sizes": rt.zeros(2, "float32", "cpu")}, TypeError, "must hold integers"),
        ({"group_sizes": [[4], [4]]}, ValueError, "one axis"),
        ({"group_sizes": [[1], [1, 2]]}, TypeError, "holds list"),
        ({"out_dtype": "foo"}, TypeError, "out_dtype is foo; use one of bfloat16, float16, float32$"),
        ({"lhs": np.ma.masked_all((8, 4), np.float32)}, TypeError, "mask"),
        ({"group_sizes": np.ma.array([3, 5], mask=[0, 1])}, TypeError, "group_sizes: it has a mask"),
        ({"group_sizes": np.array([3, 5], "m8[s]")}, TypeError, "holds timedelta64"),
        ({"group_sizes": None}, TypeError, "group_sizes has the type NoneType"),
        ({"bias": ones(6)}, ValueError, r"must be \[groups, n\] = \(2, 6\)"),
        ({"bias": ones(2, 6, dtype=np.float64)}, TypeError, "bias is float64"),
        ({"rhs": ones(8, 6)}, ValueError, "for a weight gradient, pass lhs.T"),
        ({"rhs": ones(4, 6)}, ValueError, "add up to 8, but lhs has only 4 columns"),
        ({"rhs": ones(4, 6), "bias": ones(2, 6)}, ValueError, "takes no bias"),
        ({"out_dtype": "int8"}, TypeError, "out_dtype is int8"),
        ({"precision": "low"}, ValueError, "use one of highest, tf32"),
        ({"out": ones(6, 8)}, ValueError, r"out has shape \(6, 8\)"),
        ({"out": ones(8, 6, dtype=np.float16)}, TypeError, "pass out_dtype="),
        ({"out": np.broadcast_to(ones(6), (8, 6))}, ValueError, "out is read-only"),
        ({"out": np.lib.stride_tricks.as_strided(ones(6), (8, 6), (0, 4))}, ValueError, "share memory"),
        ({"lhs": SQUARE[:, :4], "out": SQUARE[:, 2:]}, ValueError, "out overlaps lhs"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=f"ragged_dot: .*{message}"):
        rt.ragged_dot(**{"lhs": ones(8, 4), "rhs": ones(2, 4, 6), "group_sizes": [3, 5], **changes})


def test_out_may_interleave_with_an_input():
    both = ones(8, 10)
    rt.ragged_dot(both[:, :4], ones(2, 4, 6), [3, 5], out=both[:, 4:])
    assert (both == [1] * 4 + [4] * 6).all()
