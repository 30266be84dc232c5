import math

import numpy as np
import pytest
from convolutions import reference
from matmul_support import assert_close, sum_error
from support import BF16, normal, poisoned

import gpurt as rt

TO_NCDHW = (0, 4, 1, 2, 3)


def check(device, x_shape, taps, dtype=BF16, multiplier=1, addends=False, layout="NDHWC", **options):
    """The arrays are dense in ``layout``, and the output starts as NaN."""
    groups = x_shape[4]
    values = {"x": normal(x_shape, dtype), "w": normal((groups * multiplier, *taps, 1), dtype, 1)}
    shape = reference(**values, groups=groups, **options).shape
    if addends:
        values |= {"bias": normal(shape[4], np.float32, 2), "residual": normal(shape, dtype, 3)}

    def arrange(each):
        return np.ascontiguousarray(each.transpose(TO_NCDHW)) if layout == "NCDHW" and each.ndim > 1 else each

    arrays = {name: rt.asarray(arrange(each), device=device) for name, each in values.items()}
    expected = arrange(reference(**values, groups=groups, **options))
    plan = rt.plan(rt.conv3d, **arrays, groups=groups, layout=layout, impl="portable", **options)
    assert "depthwise" in plan.explain()
    assert plan.workspace_bytes <= values["w"].nbytes
    with rt.redzones():
        out = plan(**arrays, out=poisoned(expected.shape, dtype, device))
    assert_close(out, expected, 1.2 * sum_error(math.prod(taps)))


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32], ids=["bf16", "f16", "f32"])
@pytest.mark.parametrize("layout", ["NDHWC", "NCDHW"])
def test_types_and_layouts(chip, dtype, layout):
    check(chip, (2, 3, 5, 11, 24), (3, 3, 3), dtype, addends=True, layout=layout, padding=1, activation="silu")


@pytest.mark.parametrize(
    ("taps", "stride", "channels", "options"),
    [
        (3, 2, 8, {}),
        (2, 5, 8, {"padding_mode": "replicate", "activation": "relu"}),
        (7, 3, 8, {"activation": "gelu"}),
        (9, 1, 8, {}),
        (11, 6, 3, {"padding_mode": "replicate"}),
        (3, 1, 8, {"multiplier": 3}),
        (1, 2, 5, {"multiplier": 2, "layout": "NCDHW"}),
    ],
)
def test_geometries(chip, taps, stride, channels, options):
    """The width's taps and stride choose the kernel, and the rest is random."""
    rng = np.random.default_rng(taps)
    for seed in range(8):
        filter_taps, dilation, padding = (
            (*rng.integers(1, 4, 2), taps),
            rng.integers(1, 5, 3),
            rng.integers(0, 5, (3, 2)),
        )
        sizes = np.maximum(dilation * (np.array(filter_taps) - 1) + 1 - padding.sum(1), 1) + rng.integers(0, (3, 3, 50))
        geometry = {"stride": (*rng.integers(1, 3, 2), stride), "dilation": dilation, "padding": padding.tolist()}
        check(chip, (2, *sizes, channels), filter_taps, addends=seed % 2, **geometry, **options)


def test_edges(chip):
    check(chip, (0, 1, 1, 3, 8), (1, 1, 3))
    check(chip, (1, 1, 1, 3, 8), (1, 1, 3), multiplier=0)
    check(chip, (1, 1, 1, 6, 8), (1, 1, 1), dilation=(1, 1, 2**30 + 1))
    check(chip, (1, 1, 1, 6, 8), (1, 1, 3), stride=(1, 1, 2**30 + 1))


def test_an_infinity_reaches_only_the_outputs_whose_taps_it_meets(chip):
    x, w = np.ones((1, 1, 1, 20, 8), BF16), np.ones((8, 1, 1, 9, 1), BF16)
    x[..., 10, 3] = np.inf
    out = rt.conv3d(rt.asarray(x, device=chip), rt.asarray(w, device=chip), groups=8, impl="portable")
    assert np.argwhere(out.numpy()[0, 0, 0] != 9).tolist() == [[at, 3] for at in range(2, 11)]


@pytest.mark.parametrize("operand", ["x", "w", "residual", "out"])
def test_any_strides(chip, operand):
    shapes = {"x": (2, 3, 4, 7, 8), "w": (8, 2, 2, 3, 1), "residual": (2, 2, 3, 5, 8), "out": (2, 2, 3, 5, 8)}
    values = {name: normal(shape, BF16, seed) for seed, (name, shape) in enumerate(shapes.items())}
    arrays = {name: rt.asarray(each.copy(), device=chip) for name, each in values.items()}
    whole = poisoned((*shapes[operand][:4], 2 * shapes[operand][4]), BF16, chip)
    arrays[operand] = whole[::-1, :, :, ::-1, 1::2]
    arrays[operand].copy_from(values[operand])
    expected = reference(values["x"], values["w"], None, values["residual"], groups=8)
    assert_close(rt.conv3d(**arrays, groups=8, impl="portable"), expected, sum_error(12))
    assert np.isnan(whole.numpy()).sum() == whole.size // 2


@pytest.mark.parametrize("operand", ["x", "out"])
@pytest.mark.parametrize("outer", [(5, 1, 1, 1), (1, 1, 1, 5)], ids=["batch", "row"])
def test_offsets_past_four_gigabytes(chip, operand, outer):
    x, w, padding = normal((*outer, 8), BF16), normal((8, 1, 1, 3, 1), BF16, 1), [(0, 0), (0, 0), (1, 1)]
    arrays = {"x": rt.asarray(x, device=chip), "w": rt.asarray(w, device=chip)}
    arrays[operand] = chip.allocate(10 << 30).view((5, 1 << 30), BF16)[:, :8].reshape(x.shape)
    arrays[operand].copy_from(x)
    out = rt.conv3d(**arrays, padding=padding, groups=8, impl="portable")
    assert_close(out, reference(x, w, padding=padding, groups=8), sum_error(3))
