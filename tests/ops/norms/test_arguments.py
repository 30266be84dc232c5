"""The norms' interface: layouts, plans, scripts and errors."""

import numpy as np
import pytest
from norms_support import F32, Norm, assert_close, first, last, on, operands
from support import BF16, broadcast, normal

import gpurt as rt
from gpurt.dispatch import tracing

X, ONES = normal((2, 3, 4, 5, 8), F32), np.ones(8, F32)
BOTH = pytest.mark.parametrize("groups", [4, None], ids=["group", "rms"])


@pytest.mark.parametrize("layout", ["NDHWC", "NHWC", "NWC", "NC"])
def test_layouts_that_end_in_the_channels(runner, layout):
    x = normal((3, *[2] * (len(layout) - 2), 16), BF16)
    given, indexed = first(x, runner[0]), np.moveaxis(x, -1, 1)
    got = rt.group_norm(given, 2, activation="silu", layout=layout, impl=runner[1])
    assert_close(got, np.moveaxis(Norm(2).expected(x=indexed), 1, -1))
    got = rt.rms_norm(given, activation="silu", impl=runner[1])
    assert_close(got, np.moveaxis(Norm(None, eps=1e-6).expected(x=indexed), 1, -1))


def test_rms_norm_of_one_row(runner):
    x = normal(16, BF16)
    got = rt.rms_norm(first(x, runner[0]), eps=1e-5, activation="silu", impl=runner[1])
    assert_close(got, Norm(None).expected(x=x[None])[0])


@BOTH
@pytest.mark.parametrize("place", [first, last])
def test_the_result_has_the_memory_order_of_x(groups, place):
    x = place(normal((2, 8, 3, 4, 5), F32), rt.device("cpu"))
    assert Norm(groups)(x).strides == x.strides


@BOTH
def test_one_script_serves_many_sizes(gpu, groups, monkeypatch):
    traces, trace = [], tracing.trace
    monkeypatch.setattr(tracing, "trace", lambda *arguments: traces.append(None) or trace(*arguments))
    for n, d, h, w in [(2, 4, 6, 8), (3, 6, 10, 4), (5, 8, 4, 14), (2, 10, 22, 6)]:
        small = (n, 16, d // 2, h // 2, w // 2)
        arrays = operands((n, 16, d, h, w), BF16, scale=small, shift=small)
        assert_close(Norm(groups)(**on(gpu, last, arrays)), Norm(groups).expected(**arrays))
    assert len(traces) == 1


def test_a_plan_takes_other_sizes(device):
    arrays = operands((2, 16, 7), BF16)
    x, weight, bias = on(device, last, arrays).values()
    plan = rt.plan(rt.group_norm, x[:1], 4, weight, bias, activation="silu", layout="NCW")
    assert_close(plan(x, weight=weight, bias=bias), Norm(4).expected(**arrays))
    plan = rt.plan(rt.rms_norm, x[:1], weight, bias, eps=1e-5, axis=1, activation="silu")
    assert_close(plan(x, weight, bias), Norm(None).expected(**arrays))


SHARED = [
    ({"weight": ONES[:4]}, ValueError, r"weight has shape \(4,\), but x .* needs \(8,\)"),
    ({"bias": ONES[None]}, ValueError, "bias has shape"),
    ({"weight": ONES.astype(np.int32)}, TypeError, "weight is int32"),
    ({"scale": ONES}, ValueError, "scale has shape"),
    ({"scale": X[:, :2]}, ValueError, "each extent must divide"),
    ({"scale": X[:0]}, ValueError, "each extent must divide"),
    ({"shift": X[..., :4]}, ValueError, "axis 4 must equal"),
    ({"eps": -1e-5}, ValueError, "eps is -1e-05"),
    ({"eps": float("nan")}, ValueError, "eps is nan"),
    ({"eps": "small"}, TypeError, "eps must be a number"),
    ({"activation": "tanh"}, ValueError, "activation is 'tanh'"),
    ({"out_dtype": "float64"}, TypeError, "out_dtype is float64"),
    ({"out": np.empty(X.shape, np.float16)}, TypeError, "pass out_dtype="),
    ({"out": X[::-1]}, ValueError, "out overlaps x"),
]


@pytest.mark.parametrize(("options", "error", "message"), SHARED)
def test_bad_arguments_of_both(options, error, message):
    with pytest.raises(error, match=f"group_norm: .*{message}"):
        rt.group_norm(X, 2, **options)
    with pytest.raises(error, match=f"rms_norm: .*{message}"):
        rt.rms_norm(X, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rt.group_norm(X, 3), ValueError, "must divide x's 8 channels"),
        (lambda: rt.group_norm(X, 0), ValueError, "groups is 0"),
        (lambda: rt.group_norm(X, 2.0), TypeError, "groups must be an integer"),
        (lambda: rt.group_norm(X[0], 2), ValueError, "layout NDHWC names 5 axes"),
        (lambda: rt.group_norm(X, 2, layout="CNDHW"), ValueError, "layout is 'CNDHW'"),
        (lambda: rt.rms_norm(X, axis=5), ValueError, "axis is 5"),
        (lambda: rt.rms_norm(X.astype(np.float64)), TypeError, "x is float64"),
        (lambda: rt.rms_norm(np.broadcast_to(ONES[:1], 2**31)), ValueError, "an axis may have at most"),
    ],
)
def test_bad_arguments_of_one(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_scale_needs_pixels_that_32_bits_can_count(gpu):
    small = rt.zeros((1, 1, 8), BF16, gpu)
    with pytest.raises(rt.UnsupportedError, match="work on x in parts"):
        rt.rms_norm(broadcast(small, (2**16, 2**15, 8)), scale=small)
