"""What ragged_dot's cudnn leaves to the others. Its results are checked by the tests marked ``with_cudnn``."""

import fake_cudnn
import pytest

import gpurt as rt
from gpurt.ops.ragged_dot import RAGGED_DOT


@pytest.mark.parametrize(
    ("lhs", "rhs", "dtype", "reason"),
    [
        ((8, 8), (8, 8), "bfloat16", "has no weight gradient"),
        ((8, 8), (2, 8, 8), "float32", "needs operands of bfloat16 or float16"),
        ((8, 8), (2, 8, 8), "float8_e4m3fn", "needs operands of bfloat16 or float16"),
        ((8, 0), (2, 0, 8), "bfloat16", "a k of at least 1"),
    ],
)
def test_refusals_say_why(request, lhs, rhs, dtype, reason):
    fake_cudnn.install(request)
    with pytest.raises(rt.UnsupportedError, match=f"{reason}.*leave impl unset"):
        rt.ragged_dot(rt.empty(lhs, dtype, "cpu"), rt.empty(rhs, dtype, "cpu"), [4, 4], impl="cudnn")


def test_it_is_never_the_default_but_the_autotuner_may_try_it():
    assert RAGGED_DOT.automatic.index("cudnn") > RAGGED_DOT.automatic.index("portable")
