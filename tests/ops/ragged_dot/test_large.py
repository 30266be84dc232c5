"""Offsets that do not fit in 32 bits."""

import numpy as np
import pytest
from ragged import assert_matches, gradient_reference, reference
from support import BF16, in_torch, normal

import gpurt as rt

pytestmark = pytest.mark.usefixtures("most_of_the_gpu")


def spread_out(values, device):
    """``values`` with its first axis stretched over 9 GiB. On the host the gaps are never mapped."""
    step = (9 << 30) // len(values) // 256 * 256
    whole = device.allocate(step * len(values)).view((len(values), step // 2), BF16)
    view = whole[:, : values[0].size].reshape(values.shape)
    view.copy_from(values)
    return view


@pytest.mark.parametrize("operand", ["lhs", "rhs", "bias", "out"])
def test_operands_that_span_nine_gigabytes(runner, operand):
    device, impl = runner
    shapes, sizes = {"lhs": (140, 16), "rhs": (3, 16, 24), "bias": (3, 24), "out": (140, 24)}, [60, 9, 70]
    values = {name: normal(shape, BF16, seed) for seed, (name, shape) in enumerate(shapes.items())}
    arrays = {name: rt.asarray(value, device=device) for name, value in values.items()}
    arrays[operand] = spread_out(values[operand], device)
    rt.ragged_dot(group_sizes=sizes, **arrays, impl=impl)
    assert_matches(arrays["out"].numpy(), reference(values["lhs"], values["rhs"], sizes, values["bias"]), 16)


@pytest.mark.parametrize("operand", ["tokens", "rhs", "out"])
def test_a_weight_gradient_whose_strides_fit_32_bits_and_whose_tensors_do_not(runner, operand):
    device, impl = runner
    shapes, sizes = {"tokens": (140, 32), "rhs": (140, 24), "out": (5, 32, 24)}, [60, 9, 0, 1, 70]
    values = {name: normal(shape, BF16, seed) for seed, (name, shape) in enumerate(shapes.items())}
    arrays = {name: rt.asarray(value, device=device) for name, value in values.items()}
    arrays[operand] = spread_out(values[operand], device)
    rt.ragged_dot(arrays["tokens"].T, arrays["rhs"], sizes, out=arrays["out"], impl=impl)
    assert_matches(arrays["out"].numpy(), gradient_reference(values["tokens"].T, values["rhs"], sizes), 70)


@pytest.mark.parametrize(("groups", "m", "k", "n"), [(8, 448_000, 64, 7168), (512, 16_384, 4096, 2048)])
def test_tensors_of_over_two_billion_elements(runner, torch, groups, m, k, n):
    device, impl = runner
    if device.backend == "cpu" or device.info.memory_bytes < 30 << 30:
        pytest.skip("needs a GPU with 30 GB")
    there = in_torch(torch, device)
    lhs, rhs = (torch.randn(shape, dtype=torch.bfloat16, device=there) for shape in ((m, k), (groups, k, n)))
    out = torch.full((m, n), torch.nan, dtype=torch.bfloat16, device=there)
    rt.ragged_dot(lhs, rhs, np.full(groups, m // groups), out=out, impl=impl)
    for rows, weights, got in zip(lhs.chunk(groups), rhs, out.chunk(groups), strict=True):
        assert torch.allclose(got.float(), rows.float() @ weights.float(), rtol=2**-8 * 1.01, atol=1e-6 * k)
