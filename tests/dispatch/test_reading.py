"""A call is judged by its own arguments, whatever equal or identical ones an earlier call had."""

import numpy as np
import pytest
from support import FP8, kernels

import gpurt as rt


class Count:
    """An integer that can change, as a tensor can."""

    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value


def ones(device, *shape):
    return rt.asarray(np.ones(shape, "f4"), device=device)


def volume(device):
    return ones(device, 1, 10, 1, 1, 2), ones(device, 2, 1, 1, 1, 2)


def heads(device):
    return [ones(device, 1, 1, 8, 4)] * 3


def launch(device, grid=1, block=2, shared=0):
    kernels(device)["fill"].launch(grid, block, out := ones(device, 2), 1.0, 2, shared=shared)
    return out


# Each takes a device and an integer.
CALLS = {
    "stride": lambda on, n: rt.conv3d(*volume(on), stride=(n, 1, 1)),
    "one stride": lambda on, n: rt.conv3d(*volume(on), stride=n),
    "padding": lambda on, n: rt.conv3d(*volume(on), padding=[(n, 0), 0, 0]),
    "dilation": lambda on, n: rt.conv3d(ones(on, 1, 10, 1, 1, 2), ones(on, 2, 2, 1, 1, 2), dilation=(n, 1, 1)),
    "x_shape": lambda on, n: rt.conv3d_backward_data(
        ones(on, 1, 1, 1, 1, 2), volume(on)[1], (1, n, 1, 1, 2), stride=(9, 1, 1)
    ),
    "window": lambda on, n: rt.attention(*heads(on), window=(n, 0), return_stats=True)[1],
    "block": lambda on, n: rt.quantize(ones(on, 10, 4), FP8[0], block=(n, 4)).scale,
    "k": lambda on, n: rt.top_k(ones(on, 2, 8), n)[0],
}
ONLY_TWO = {
    "groups": lambda on, n: rt.conv3d(volume(on)[0], ones(on, 2, 1, 1, 1, 1), groups=n),
    "axis": lambda on, n: rt.top_k(ones(on, 1, 1, 8), 1, axis=n)[0],
    "grid": lambda on, n: launch(on, grid=n),
    "block of threads": lambda on, n: launch(on, block=(n, 1)),
    "shared": lambda on, n: launch(on, shared=n),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_option_is_read_anew(device, name):
    count = Count(2)
    for _ in range(4):
        before = CALLS[name](device, count).numpy()
    count.value = 5
    after = CALLS[name](device, count).numpy()
    assert np.array_equal(after, CALLS[name](device, 5).numpy())
    assert not np.array_equal(after, before)


def test_a_tensor_as_a_stride(torch):
    x, w, k = ones("cpu", 1, 60, 1, 1, 1), ones("cpu", 1, 1, 1, 1, 1), torch.tensor(1)
    plan = rt.plan(rt.conv3d, x, w, stride=(k, 1, 1))
    assert rt.conv3d(x, w, stride=(k, 1, 1)).shape[1] == 60
    k.fill_(5)
    assert (rt.conv3d(x, w, stride=(k, 1, 1)).shape[1], plan(x[:, :50], w).shape[1]) == (12, 50)


@pytest.mark.parametrize("name", CALLS | ONLY_TWO)
def test_a_float_is_refused_after_the_integer_that_it_equals(device, name):
    call = (CALLS | ONLY_TWO)[name]
    for _ in range(4):
        call(device, 2)
    with pytest.raises(TypeError, match="integer"):
        call(device, 2.0)


def test_a_number_is_refused_after_the_truth_value_that_it_equals(device):
    x, operands = ones(device, 8), heads(device)
    for _ in range(4):
        rt.top_k(x, 1, largest=True), rt.attention(*operands, causal=True)
    with pytest.raises(TypeError, match="True or False"):
        rt.top_k(x, 1, largest=1)
    with pytest.raises(ValueError, match=r"causal is 1\.0"):
        rt.attention(*operands, causal=1.0)


@pytest.mark.parametrize("number", [10**400, -1e39], ids=["10**400", "-1e39"])
@pytest.mark.parametrize(
    "call",
    [
        lambda a, n: rt.matmul(a, a, alpha=n),
        lambda a, n: rt.matmul(a, a, c=a, beta=n),
        lambda a, n: rt.matmul(a, a, out_dtype=FP8[0], out_scale=n),
        lambda a, n: rt.quantize(a, FP8[0], scale=n),
        lambda a, n: rt.Scaled(a.astype(FP8[0]), n),
        lambda a, n: rt.attention(*[a[None, None]] * 3, scale=n),
        lambda a, n: rt.attention(*[a[None, None]] * 3, dropout=n, seed=0),
    ],
)
def test_a_number_beyond_float32_is_a_value_error(device, call, number):
    with pytest.raises(ValueError, match=r"too large for float|finite in float32"):
        call(ones(device, 4, 4), number)


def test_float64_takes_a_larger_alpha_and_a_launch_refuses_a_huge_number(device):
    assert rt.matmul(np.ones((1, 1)), np.ones((1, 1)), alpha=1e300).numpy() == 1e300
    with pytest.raises(ValueError, match="too large"):
        kernels(device)["fill"].launch(1, 1, ones(device, 1), 10**400, 1)


def test_lengths_and_a_window_may_hold_arrays_of_no_axes(device):
    values = [rt.asarray(np.arange(32, dtype="f4").reshape(1, 1, 8, 4) / 32, device=device)] * 3
    for count in (3, 3, 5):
        given = {"lengths": (None, [np.array(count)]), "window": (np.array(count), 0), "seed": np.array([1])}
        expected = rt.attention(*values, lengths=(None, [count]), window=(count, 0), impl="portable")
        assert np.array_equal(rt.attention(*values, **given, impl="portable").numpy(), expected.numpy())
