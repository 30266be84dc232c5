import numpy as np
import pytest

import gpurt as rt

Q, K = np.ones((2, 4, 5, 8), "f4"), np.ones((2, 2, 6, 8), "f4")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, r"must be \[batch, heads, seq, dim\]"),
        ({"q": Q[:, :3]}, ValueError, "must divide"),
        ({"q": Q[:, :0]}, ValueError, "needs a head"),
        ({"v": K[:, :, :5]}, ValueError, "k and v the heads and seq"),
        ({"k": K.astype("f2")}, TypeError, "q is float32 but k is float16"),
        ({"causal": "up"}, ValueError, "causal"),
        ({"scale": np.nan}, ValueError, "must be finite"),
        ({"mask": np.ones((6, 5), bool)}, ValueError, "must broadcast"),
        ({"mask": np.ones((5, 6), int)}, TypeError, "mask is int64"),
        ({"window": (-1, 2)}, ValueError, "window"),
        ({"lengths": ([5, 6], None)}, ValueError, "from 0 to 5"),
        ({"lengths": (None, [1.0, 2.0])}, TypeError, "must hold integers"),
        ({"lengths": (None, [1])}, ValueError, r"must be \(2,\)"),
        ({"dropout": 0.1}, ValueError, "needs a seed"),
        ({"dropout": 1, "seed": 0}, ValueError, "less than 1"),
        ({"dropout": 0.1, "seed": 0.5}, TypeError, "seed must be an integer"),
        ({"return_stats": True, "out": Q.copy()}, TypeError, "out must be a tuple"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        rt.attention(**{"q": Q, "k": K, "v": K} | changes)


def test_the_backward_pass_checks_its_own_operands():
    with pytest.raises(ValueError, match="stats has shape"):
        rt.attention_backward(Q, Q, K, K, Q, np.ones((2, 4, 5, 1), "f4"))


def test_a_plan_names_the_op_when_an_option_is_unknown():
    with pytest.raises(TypeError, match=r"^attention_backward\(\) got an unexpected keyword argument 'return_stats'"):
        rt.plan(rt.attention_backward, Q, Q, K, K, Q, Q[..., 0], return_stats=True)


def test_the_backward_pass_follows_the_preference_for_attention():
    with rt.prefer("attention", "portable"):
        assert rt.plan(rt.attention_backward, Q, Q, K, K, Q, Q[..., 0]).impl == "portable"
