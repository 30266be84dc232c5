import numpy as np
import pytest

import gpurt as rt

A, B = np.ones((2, 3), np.float32), np.ones((3, 4), np.float32)
CODES = np.zeros((4, 6), "float8_e4m3fn")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rt.matmul(A, A), ValueError, r"k = 3 but b \(2, 3\) has k = 2; .*pass b.mT"),
        (lambda: rt.matmul(A, np.ones((), np.float32)), ValueError, "at least one axis"),
        (lambda: rt.matmul(np.stack([A] * 2), np.stack([B] * 3)), ValueError, "do not broadcast"),
        (lambda: rt.matmul(A, B.astype(np.float16)), TypeError, "a is float32 but b is float16"),
        (lambda: rt.matmul(A.astype(int), B.astype(int)), TypeError, "a is int64; use one of"),
        (lambda: rt.matmul(CODES, np.ones((6, 2))), TypeError, "b is float64; use one of"),
        (lambda: rt.matmul(A, [[1]]), TypeError, "b has the type list"),
        (lambda: rt.matmul(A, B, bias=A[0]), ValueError, r"bias has shape \(3,\), which does not broadcast"),
        (lambda: rt.matmul(A, B, beta=1), ValueError, "there is no c"),
        (lambda: rt.matmul(A, B, c=B[0], beta=B[0]), TypeError, "beta is a ndarray, and must be a number"),
        (lambda: rt.plan(rt.matmul, np.broadcast_to(A, (65536, 65536, 2, 3)), B), ValueError, "nor the whole batch"),
        (lambda: rt.matmul(A, B, alpha=1j), TypeError, "must be a real number"),
        (lambda: rt.matmul(A, B, activation="tanh"), ValueError, "use one of relu, gelu"),
        (lambda: rt.matmul(A + 0j, B + 0j, activation="relu"), TypeError, "not defined for complex64"),
        (lambda: rt.matmul(A, B, out_dtype="float64"), TypeError, "out_dtype is float64"),
        (lambda: rt.matmul(A, B, out_scale=2), ValueError, "needs an fp8 out_dtype"),
        (lambda: rt.matmul(A, B, out_dtype=CODES.dtype, out_scale=A), ValueError, "must be one number"),
        (lambda: rt.matmul(A, B[:, :3], out=A), ValueError, "out overlaps a"),
        (lambda: rt.matmul(B, np.eye(4, dtype="f4"), c=(c := B + 1)[::-1], beta=1, out=c), ValueError, "overlaps c"),
        (lambda: rt.Scaled(A, 1), TypeError, "data is float32; use one of float8"),
        (lambda: rt.Scaled(CODES, np.ones(1)), TypeError, "scale is float64"),
        (lambda: rt.Scaled(CODES, A), ValueError, "does not broadcast .* pass block="),
        (lambda: rt.Scaled(CODES, A, (2, 4)), ValueError, r"in blocks of \(2, 4\) needs \(2, 2\)"),
        (lambda: rt.Scaled(CODES, 1).to("float8_e5m2"), TypeError, "use one of float8_e4m3fn, float8_e4m3fnuz"),
        (lambda: rt.quantize(A, "float16"), TypeError, "dtype is float16"),
        (lambda: rt.quantize(A, CODES.dtype, block=(0, 1)), ValueError, "each positive or -1"),
        (lambda: rt.quantize(A, CODES.dtype, block=128), ValueError, "needs 2 extents"),
        (lambda: rt.quantize(A, CODES.dtype, scale=B), ValueError, "does not broadcast"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_operands_on_two_devices(gpu):
    with pytest.raises(ValueError, match="a is on cpu but b is on"):
        rt.matmul(A, rt.asarray(B, device=gpu))


def test_a_plan_keeps_its_options_and_takes_other_sizes():
    plan = rt.plan(rt.matmul, A, B, alpha=-1, activation="relu", bias=np.full(4, 5, np.float32))
    assert plan(np.ones((3, 3), np.float32), B, bias=np.full(4, 7, np.float32)).numpy().tolist() == [[4] * 4] * 3


@pytest.mark.parametrize(
    ("op", "operands", "type_name", "name"),
    [(rt.matmul, (A, B), "out_dtype", "out_scale"), (rt.quantize, (A,), "dtype", "scale")],
    ids=["matmul", "quantize"],
)
def test_a_plan_never_drops_its_scale(op, operands, type_name, name):
    def plan(scale):
        return rt.plan(op, *operands, **{type_name: CODES.dtype, name: scale})

    assert [plan(scale)(*operands).scale.numpy() for scale in (0.5, 2)] == [0.5, 2]
    assert plan(2)(A[:1], *operands[1:]).scale.numpy() == 2
    assert plan(2)(*operands, **{name: 4}).scale.numpy() == 4
    with pytest.raises(ValueError, match=f"{name} is None, but this plan was made for float32"):
        plan(np.ones((), np.float32))(*operands)
