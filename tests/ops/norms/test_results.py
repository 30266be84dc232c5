"""Both norms and their gradients against float64, on each path through the kernels."""

import numpy as np
import pytest
from norms_support import (
    ACTIVATIONS,
    F16,
    F32,
    Norm,
    assert_close,
    check,
    check_gradients,
    first,
    last,
    on,
    operands,
    sliced,
)
from support import BF16, broadcast, normal

import gpurt as rt
from gpurt.families.norms import portable, tiles

BOTH = pytest.mark.parametrize("groups", [4, None], ids=["group", "rms"])
ORDERS = pytest.mark.parametrize("place", [last, first], ids=["last", "first"])
FULL = pytest.mark.full


def check_both_ways(runner, norm, arrays, place):
    check(runner, norm, arrays, place)
    check_gradients(runner, norm, arrays, place)


@pytest.mark.every_chip
@ORDERS
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((1, 128, 3, 8, 40), 32),  # several groups in an access, and several steps in a tile
        ((2, 24, 2, 4, 5), 24),
        ((2, 40, 9, 8), 1),
        ((1, 520, 8), 2),  # two strips
        ((1, 8, 3, 48, 64), 2),  # several tiles in a channel
        ((200, 8, 8), 2),  # more tiles than blocks
    ],
    ids=str,
)
def test_group_norm(runner, shape, groups, place):
    check_both_ways(runner, Norm(groups), operands(shape, BF16), place)


@pytest.mark.parametrize(
    ("shape", "place"),
    [
        *(pytest.param((2, c, 3, 5, 8), last, marks=pytest.mark.every_chip) for c in (8, 96, 128, 384, 1000)),
        ((1, 96, 3, 16, 24), first),
        pytest.param((1, 96, 3, 16, 24), last),
        pytest.param((2, 700, 40), first, marks=FULL),
        pytest.param((5, 4104), last, marks=FULL),  # several accesses in a thread, and the larger block
        pytest.param((3, 40000), last, marks=FULL),  # two launches
        pytest.param((2, 2100, 72), first, marks=FULL),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_rms_norm(runner, shape, place):
    check_both_ways(runner, Norm(None), operands(shape, BF16), place)


def test_the_gradient_reads_ahead_over_several_steps_and_samples(runner):
    """Three channels to a thread leave room in shared memory for both inputs. The last step is partial."""
    check_both_ways(runner, Norm(None), operands((4, 3, 6600), F32), first)


@ORDERS
@pytest.mark.parametrize("groups", [3, pytest.param(None, marks=FULL)], ids=["group", "rms"])
def test_odd_sizes(runner, groups, place):
    check_both_ways(runner, Norm(groups), operands((2, 15, 3, 7, 5), BF16), place)


@BOTH
@pytest.mark.parametrize(
    "activation", [pytest.param(each, marks=FULL) for each in ACTIVATIONS if each != "silu"], ids=str
)
def test_activations(runner, groups, activation):
    check_both_ways(runner, Norm(groups, activation), operands((2, 32, 30), F32), last)


@BOTH
@pytest.mark.parametrize("present", [(), ("weight",), ("bias",)], ids=str)
def test_parameters_may_be_absent_or_of_any_type(runner, groups, present):
    for dtype in (F16, BF16):
        arrays = operands((2, 32, 30), BF16, dtype)
        check_both_ways(runner, Norm(groups), {name: arrays[name] for name in ("x", *present)}, last)


@FULL
@BOTH
@pytest.mark.parametrize(("dtype", "out_dtype"), [(F16, F32), (F32, F16)], ids=str)
def test_the_result_may_have_another_type(runner, groups, dtype, out_dtype):
    arrays = operands((2, 32, 30), dtype)
    check(runner, Norm(groups), arrays, last, out_dtype=out_dtype)
    check_gradients(runner, Norm(groups), arrays, last, dy=normal((2, 32, 30), out_dtype, 9))


@BOTH
@pytest.mark.parametrize(
    ("scale", "shift", "place"),
    [
        ((4, 16, 1, 1, 1), (2, 16, 1, 1, 1), last),
        ((4, 16, 1, 1, 1), (1, 16, 1, 1, 1), first),
        ((4, 16, 2, 2, 4), (4, 16, 2, 2, 4), last),
        ((2, 16, 1, 6, 1), (4, 16, 1, 1, 1), last),
        pytest.param((4, 16, 1, 1, 1), (4, 16, 4, 6, 8), last, marks=FULL),
        pytest.param((4, 16, 2, 3, 8), (4, 16, 4, 6, 8), first, marks=FULL),
        pytest.param((4, 16, 2, 2, 4), (4, 16, 4, 1, 1), first, marks=FULL),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_scale_and_shift(runner, groups, scale, shift, place):
    check(runner, Norm(groups), operands((4, 16, 4, 6, 8), BF16, scale=scale, shift=shift), place)


def test_a_scale_may_have_another_order_or_many_axes(runner):
    device, impl = runner
    for shape, small in [((2, 16, 4, 6), (2, 16, 2, 3)), ((2, 16, 2, 4, 2, 6), (1, 16, 2, 2, 1, 3))]:
        arrays = operands(shape, BF16, scale=small, shift=small)
        given = on(device, first, arrays) | {"x": last(arrays["x"], device)}
        assert_close(Norm(None)(**given, impl=impl), Norm(None).expected(**arrays))


def swapped(axis, other):
    def place(values, device):
        order = [*range(values.ndim)]
        order[axis], order[other] = other, axis
        return rt.Array(first(values.transpose(order), device).internal.transpose(order))

    return place


def backwards(values, device):
    return last(values[::-1, :, ::-1], device)[::-1, :, ::-1]


IN_PLACE = {
    "channel slice": sliced(last, 1, 8, 16),
    "depth slice": sliced(last, 2, 1, 2),
    "depth slice, channels first": sliced(first, 2, 1, 2),
}
OTHERS = {
    "misaligned": sliced(last, 1, 1, 0),
    "width slice": sliced(last, 4, 1, 1),
    "frames first": swapped(1, 2),
    "samples last": swapped(0, 4),
    "backwards": backwards,
}


@BOTH
@pytest.mark.parametrize("name", [*IN_PLACE, *(pytest.param(name, marks=FULL) for name in OTHERS)])
def test_any_strides(runner, groups, name):
    check_both_ways(runner, Norm(groups), operands((2, 96, 3, 2, 8), BF16), (IN_PLACE | OTHERS)[name])


@BOTH
@pytest.mark.parametrize("name", IN_PLACE)
def test_slices_are_not_copied(gpu, groups, name):
    x = IN_PLACE[name](normal((2, 96, 3, 2, 8), BF16), gpu)
    plan = rt.plan("group_norm", x, groups, layout="NCDHW") if groups else rt.plan("rms_norm", x, axis=1)
    assert "copied" not in plan.explain()
    assert "x is copied" in rt.plan("rms_norm", x[..., 1:], axis=1).explain()


@BOTH
def test_dy_and_out_may_be_laid_out_otherwise(runner, groups):
    arrays = operands((2, 32, 5, 8), BF16)
    check(runner, Norm(groups), arrays, last, place_out=first)
    check_gradients(runner, Norm(groups), arrays, last, place_dy=first)

    def expanded(dy, device):
        return broadcast(first(dy[:1, :1, :1, :1], device), dy.shape)

    check_gradients(runner, Norm(groups), arrays, last, expanded, np.full((2, 32, 5, 8), 0.5, BF16))


@ORDERS
@pytest.mark.parametrize("outlier", [1000, 0, -30000])
def test_the_variance_survives_a_large_mean(runner, place, outlier):
    """Half a float32 step of the mean is 3e-5. Summing squares would be wrong by a tenth."""
    x = 1000 + normal((1, 8, 40000), F32)
    x[:, :, 0] = outlier
    got, expected = Norm(2)(place(x, runner[0]), impl=runner[1]).numpy(), Norm(2).expected(x=x)
    np.testing.assert_allclose(got, expected, 1e-5, 2e-4)


@BOTH
def test_a_tiny_eps_still_gives_zeros(runner, groups):
    arrays = operands((2, 32, 30), BF16)
    arrays["x"][1], arrays["bias"][:] = 1000 if groups else 0, 0
    check(runner, Norm(groups, eps=1e-27), arrays, last)
    check_gradients(runner, Norm(groups, eps=1e-27), arrays, last)
    check(runner, Norm(groups, eps=0), operands((2, 32, 30), BF16), last)


@BOTH
def test_a_nan_reaches_only_what_is_normalised_with_it(runner, groups):
    arrays = operands((2, 32, 30), BF16)
    arrays["x"][1, 31, 29] = np.nan
    got = Norm(groups)(**on(runner[0], last, arrays), impl=runner[1]).numpy()
    np.testing.assert_array_equal(np.isnan(got), np.isnan(Norm(groups).expected(**arrays)))


@BOTH
def test_x_may_be_replaced_in_place(runner, groups):
    arrays = operands((2, 32, 300), BF16)
    given = on(runner[0], last, arrays)
    assert_close(Norm(groups)(**given, out=given["x"], impl=runner[1]), Norm(groups).expected(**arrays))


@BOTH
@pytest.mark.parametrize("shape", [(0, 8, 4), (2, 8, 0)], ids=str)
def test_an_empty_x_gives_zero_gradients(runner, groups, shape):
    device, impl = runner
    given = on(device, first, operands(shape, BF16))
    assert Norm(groups)(**given, impl=impl).shape == shape
    out = [rt.empty(shape, BF16, device), *(first(np.full(8, np.nan, F32), device) for _ in range(2))]
    Norm(groups).gradients(impl, out, given["x"], **given)
    assert not np.any([each.numpy() for each in out[1:]])


@FULL
@BOTH
@pytest.mark.parametrize("setting", tiles.SETTINGS[1:], ids=str)
def test_the_autotuners_other_runners(gpu, groups, setting, monkeypatch):
    monkeypatch.setattr(portable, "SETTINGS", [setting])
    shape = (1, 96, 500 + tiles.SETTINGS.index(setting))  # A Plan is cached with its runner.
    assert str(setting) in rt.plan("rms_norm", rt.empty(shape, BF16, gpu)).explain()
    check_both_ways((gpu, "portable"), Norm(groups), operands(shape, BF16), last)
