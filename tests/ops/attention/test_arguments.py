import numpy as np
import pytest

import gpurt as rt

Q, K = np.ones((2, 4, 5, 8), "f4"), np.ones((2, 2, 6, 8), "f4")
PACKED = {"q": Q[:1], "k": K[:1], "v": K[:1], "cu_seqlens": ([0, 2, 5], [0, 3, 6])}
PAGED = {"page_table": [[0, 1], [1, 0]]}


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
        ({"softcap": 0}, ValueError, "None for no cap"),
        ({"softcap": -1.0}, ValueError, "softcap is -1.0"),
        ({"softcap": np.inf}, ValueError, "softcap is inf"),
        ({"softcap": np.nan}, ValueError, "softcap is nan"),
        ({"softcap": "30"}, TypeError, "softcap"),
        ({"sinks": np.ones(2, "f4")}, ValueError, r"must be \(4,\): a logit for each head"),
        ({"sinks": np.ones(4)}, TypeError, "sinks is float64"),
        ({"cu_seqlens": ([0, 5], [0, 6])}, ValueError, "the batch must be 1"),
        (PACKED | {"cu_seqlens": [0, 2, 5]}, TypeError, "must be a pair"),
        (PACKED | {"cu_seqlens": [0, 5]}, TypeError, "must be a pair"),
        (PACKED | {"cu_seqlens": ([0, 5], None)}, TypeError, "must be a pair"),
        (PACKED | {"cu_seqlens": ([], [])}, ValueError, r"must be \(sequences \+ 1,\)"),
        (PACKED | {"cu_seqlens": ([0, 5], [0, 3, 6])}, ValueError, "2 q totals but 3 kv totals"),
        (PACKED | {"cu_seqlens": ([2, 5], [0, 6])}, ValueError, "q totals in cu_seqlens start at 2"),
        (PACKED | {"cu_seqlens": ([0, 2, 5], [0, 4, 2])}, ValueError, "kv totals in cu_seqlens fall from 4 to 2"),
        (PACKED | {"cu_seqlens": ([0, 6], [0, 6])}, ValueError, "end at 6, and must be at most 5"),
        (PACKED | {"cu_seqlens": ([0, 5.0], [0, 6])}, TypeError, "must hold integers"),
        (PACKED | {"cu_seqlens": (rt.asarray(Q[0, 0, 0], device="cpu"), [0, 6])}, TypeError, "must be integers"),
        (PACKED | {"cu_seqlens": (range(2**70), [0, 6])}, ValueError, "at most"),
        (PACKED | {"lengths": ([5], None)}, ValueError, "cu_seqlens cannot be combined with lengths"),
        (PACKED | {"mask": np.ones(6, bool)}, ValueError, "cu_seqlens cannot be combined with mask"),
        (PACKED | {"page_table": [[0]]}, ValueError, "cu_seqlens cannot be combined with page_table"),
        (PAGED | {"mask": np.ones(12, bool)}, ValueError, "page_table cannot be combined with mask"),
        (PAGED | {"dropout": 0.1, "seed": 1}, ValueError, "page_table cannot be combined with dropout"),
        (PAGED | {"lengths": (None, [12, 13])}, ValueError, "from 0 to 12"),
        (PAGED | {"v": K[:1]}, ValueError, "k and v the pages"),
        ({"page_table": [[0, 1]]}, ValueError, "a row for each of q's batch elements"),
        ({"page_table": [0, 1]}, ValueError, r"must be \[batch, n\]"),
        ({"page_table": [[0, 1], [0]]}, ValueError, r"must be \[batch, n\]"),
        ({"page_table": np.zeros(2, int)}, ValueError, r"must be \[batch, n\]"),
        ({"page_table": np.zeros((2, 2))}, TypeError, "must hold integers"),
        ({"page_table": rt.asarray(Q[:, 0, 0], device="cpu")}, TypeError, "must be integers"),
        ({"page_table": [[0, 1], [1, 2]]}, ValueError, r"page_table\[1, 1\] is 2, but k and v have 2 pages"),
        ({"page_table": [[0, -1], [1, 0]], "lengths": (None, [7, 7])}, ValueError, r"page_table\[0, 1\] is -1"),
        ({"return_stats": True, "out": Q.copy()}, TypeError, "out must be a tuple"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        rt.attention(**{"q": Q, "k": K, "v": K} | changes)


def test_the_backward_pass_checks_its_own_operands():
    with pytest.raises(ValueError, match="stats has shape"):
        rt.attention_backward(Q, Q, K, K, Q, np.ones((2, 4, 5, 1), "f4"))


def test_pages_have_no_backward_pass():
    with pytest.raises(ValueError, match="page_table is for the forward pass only"):
        rt.attention_backward(Q, Q, K, K, Q, Q[..., 0], **PAGED)


def test_a_plan_names_the_op_when_an_option_is_unknown():
    with pytest.raises(TypeError, match=r"^attention_backward\(\) got an unexpected keyword argument 'return_stats'"):
        rt.plan(rt.attention_backward, Q, Q, K, K, Q, Q[..., 0], return_stats=True)


def test_the_backward_pass_follows_the_preference_for_attention():
    with rt.prefer("attention", "portable"):
        assert rt.plan(rt.attention_backward, Q, Q, K, K, Q, Q[..., 0]).impl == "portable"
