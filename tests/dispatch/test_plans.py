import threading

import numpy as np
import pytest

import gpurt as rt
from gpurt import settings

LHS, RHS, SIZES = np.ones((8, 16), np.float32), np.ones((2, 16, 16), np.float32), [3, 5]


def chosen(**options):
    return rt.plan(rt.ragged_dot, LHS, RHS, SIZES, **options).impl


def test_a_plan_is_cached_explains_itself_and_runs():
    plan = rt.plan(rt.ragged_dot, LHS, RHS, SIZES, out_dtype="float16")
    assert plan is rt.plan("ragged_dot", LHS + 1, RHS, [8, 0], out_dtype=np.float16)
    assert plan.explain().splitlines() == [
        "ragged_dot: float32 [8, 16] x float32 [2, 16, 16] -> float16 on cpu",
        "  runs numpy: one NumPy product in float32 for each group",
        "  hopper needs a Hopper GPU (sm_90a), and this is cpu",
        "  portable could serve, but numpy comes first",
        "  cudnn needs an NVIDIA GPU, and this is cpu",
        "  expand could serve, but runs only on request",
    ]
    np.testing.assert_array_equal(plan(LHS, RHS, SIZES).numpy(), np.full((8, 16), 16, np.float16), strict=True)


def test_threads_leave_no_preference_behind():
    first, second = rt.prefer("ragged_dot", "portable"), rt.prefer("ragged_dot", "portable")
    with first, second:  # the order in which two threads can interleave
        assert chosen() == "portable"
    assert chosen() == "numpy"


def test_a_plan_takes_any_number_of_rows_but_no_other_problem():
    plan = rt.plan(rt.ragged_dot, LHS, RHS, SIZES)
    assert plan(np.ones((9, 17), np.float32)[:, 1:], RHS, SIZES).numpy()[:, 0].tolist() == [16] * 8 + [0]
    with pytest.raises(TypeError, match=r"ragged_dot\(\) got an unexpected keyword argument 'padding'"):
        chosen(padding=1)
    with pytest.raises(TypeError, match="out_dtype is fixed by the plan"):
        plan(LHS, RHS, SIZES, out_dtype="float16")
    with pytest.raises(ValueError, match="bias is float32, but this plan was made for None"):
        plan(LHS, RHS, SIZES, bias=np.ones((2, 16), np.float32))


def test_impl_is_strict():
    assert (chosen(impl=" Portable "), chosen(impl="fused")) == ("portable", "portable")
    with pytest.raises(rt.UnsupportedError, match="ragged_dot: hopper needs a Hopper GPU"):
        chosen(impl="hopper")
    with pytest.raises(ValueError, match="impl is 'fast'; use one of hopper, numpy, portable"):
        chosen(impl="fast")


def test_a_preference_that_cannot_serve_is_logged_once(caplog):
    settings.warn_once.cache_clear()
    with rt.prefer("ragged_dot", "hopper"):
        for rows in (8, 7, 8):
            assert rt.plan(rt.ragged_dot, LHS[:rows], RHS, [3, 4]).impl == "numpy"
    (record,) = caplog.records
    assert "not the preferred hopper: hopper needs a Hopper GPU" in record.message


def test_a_block_beats_a_call_and_a_call_beats_the_variable(monkeypatch):
    monkeypatch.setenv("GPURT_RAGGED_DOT", " FUSED ")
    assert chosen() == "portable"
    rt.prefer("ragged_dot", "numpy")
    try:
        with rt.prefer(rt.ragged_dot, "portable"):
            elsewhere = []
            thread = threading.Thread(target=lambda: elsewhere.append(chosen()))
            thread.start(), thread.join()
            assert (chosen(), chosen(impl="numpy"), elsewhere) == ("portable", "numpy", ["numpy"])
        assert chosen() == "numpy"
    finally:
        rt.prefer("ragged_dot", None)
    assert chosen() == "portable"


def test_bad_names_list_the_good_ones(monkeypatch):
    with pytest.raises(ValueError, match="use one of ragged_dot"):
        rt.prefer("softmax", "portable")
    with pytest.raises(ValueError, match="use one of hopper"):
        rt.prefer("ragged_dot", "cublas")
    monkeypatch.setenv("GPURT_RAGGED_DOT", "fast")
    with pytest.raises(ValueError, match="GPURT_RAGGED_DOT is 'fast'; use one of hopper"):
        chosen()
