"""Every design of the Hopper kernel, not only those that the cost model would pick for small tests."""

import numpy as np
import pytest
from convolutions import check, check_gradients, random_geometry, reference
from support import BF16, normal

import gpurt as rt
from gpurt.ops.conv3d.hopper import forward, forward_designs, gradient_designs
from gpurt.ops.conv3d.hopper.layers import FilterAxis, Layer


@pytest.fixture
def only(monkeypatch, forget):
    """Narrows a ranking with a function of it."""
    rankings = {designs: designs.ranked for designs in (forward_designs, gradient_designs)}

    def narrow(choose, designs=forward_designs):
        def ranked(layer, pixels, multiprocessors, most):
            return choose(rankings[designs](layer, pixels, multiprocessors))[:most]

        forget()
        monkeypatch.setattr(designs, "ranked", ranked)

    return narrow


def having(kind, **fields):
    return lambda found: [each for each in found if each.kind.name == kind and fields.items() <= each._asdict().items()]


@pytest.mark.parametrize("kind", ["halo", "gathered", "im2col"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("channels", "row_bytes"), [(16, 32), (96, 64), (72, 128)])
def test_each_loader_and_row_size(on_hopper, only, kind, stride, channels, row_bytes):
    only(having(kind, row_bytes=row_bytes, split=1))
    options = {"stride": stride, "padding": 1, "padding_mode": "replicate" if kind == "gathered" else "zeros"}
    check(on_hopper, (2, 3, 19, 21, channels), (40, 3, 3, 3, channels), addends=True, **options)


@pytest.mark.parametrize("split", [2, 3, 4, 6, 8])
def test_blocks_that_share_a_tile(on_hopper, only, split):
    only(having("halo", split=split))
    check(on_hopper, (1, 3, 8, 9, 64), (24, 3, 3, 3, 64), addends=True, padding=1, activation="relu")


@pytest.mark.parametrize("kind", ["halo", "gathered", "im2col"])
def test_blocks_that_take_many_tiles(on_hopper, only, kind):
    only(having(kind, filters=32, m_tiles=1, split=1, stack=1))
    padding_mode = "replicate" if kind == "gathered" else "zeros"
    check(on_hopper, (2, 3, 40, 48, 16), (40, 3, 2, 2, 16), padding=[(4, 2), (1, 1), (0, 1)], padding_mode=padding_mode)


@pytest.mark.parametrize("kind", ["halo", "gathered"])
@pytest.mark.parametrize(("channels", "filters", "planes"), [(3, 32, 3), (32, 32, 3), (96, 3, 3), (16, 70, 2)])
def test_sweeps_through_the_depth(on_hopper, only, kind, channels, filters, planes):
    only(having(kind, stack=planes, m_tiles=2))
    options = {"padding": [(2, 1), (1, 1), (1, 1)], "padding_mode": "replicate" if kind == "gathered" else "zeros"}
    check(on_hopper, (2, 22, 30, 41, channels), (filters, planes, 3, 3, channels), addends=True, **options)


@pytest.mark.parametrize("seed", range(12))
def test_random_designs(on_hopper, only, seed):
    rng = np.random.default_rng(seed)
    for turn in range(5):
        x, w, options = random_geometry(rng, thin=False, room=30)
        place = rng.integers(1 << 30)
        only(lambda found, place=place: [found[place % len(found)]])
        check(on_hopper, x, w, (BF16, np.float16)[turn % 2], addends=turn > 2, seed=seed, **options)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (24, 1), (24, 2)])
@pytest.mark.parametrize("stride", [1, 2])
def test_an_infinity_reaches_only_its_own_windows(on_hopper, channels, groups, stride):
    x, w = normal((1, 3, 12, 12, groups * channels), BF16), np.ones((16, 3, 3, 3, channels), BF16)
    x[0, 1, 5, 6, -channels] = np.inf
    options = {"stride": stride, "padding": 1, "groups": groups}
    got = rt.conv3d(*(rt.asarray(each, device=on_hopper[0]) for each in (x, w)), **options, impl="hopper").numpy()
    np.testing.assert_allclose(got.astype(np.float64), reference(x, w, **options), rtol=0.01, atol=0.01)


@pytest.mark.parametrize("row_bytes", [16, 32, 64, 128])
@pytest.mark.parametrize(
    ("stride", "padding_mode", "filters"), [(1, "zeros", 96), (2, "zeros", 5), (2, "replicate", 32)]
)
def test_the_weight_gradient_at_each_row_size(on_hopper, only, row_bytes, stride, padding_mode, filters):
    only(lambda found: [each for each in found if each.row_bytes == row_bytes], gradient_designs)
    channels, options = row_bytes // 2 - 5, {"stride": stride, "padding": 1, "padding_mode": padding_mode}
    check_gradients(on_hopper, (2, 3, 19, 21, channels), (filters, 3, 3, 3, channels), **options)


@pytest.mark.parametrize("seed", range(10))
def test_random_designs_of_the_weight_gradient(on_hopper, only, seed):
    rng = np.random.default_rng(seed)
    for turn in range(3):
        x, w, options = random_geometry(rng, thin=False, room=20)
        place = rng.integers(1 << 30)
        only(lambda found, place=place: [found[place % len(found)]], gradient_designs)
        check_gradients(on_hopper, x, w, (BF16, np.float16)[turn % 2], seed=seed, **options)


def test_a_weight_gradient_with_whole_and_split_tiles(on_hopper, only):
    def mixed(found):
        layer = Layer(512, 512, (FilterAxis(1, 1, 1), FilterAxis(3, 1, 1), FilterAxis(3, 1, 1)))
        return [each for each in found if all(each.splitting(layer, 32, on_hopper[0].info.multiprocessors))]

    only(mixed, gradient_designs)
    check_gradients(on_hopper, (32, 1, 8, 8, 512), (512, 1, 3, 3, 512), padding=[(0, 0), (1, 1), (1, 1)])


def test_a_long_sum_of_one_sign_does_not_shrink(on_hopper):
    """The tensor cores truncate, and each block here promotes its accumulator several times."""
    x = rt.empty((1, 256, 512, 512, 8), BF16, on_hopper[0])
    x.copy_from(np.array(1.0078125, BF16))
    dw = rt.conv3d_backward_weight(x, x, (8, 1, 1, 1, 8), out_dtype="float32", impl="hopper")
    np.testing.assert_allclose(dw.numpy(), 2**26 * 1.0078125**2, rtol=3e-4)


@pytest.mark.parametrize(
    ("taps", "stride", "padding", "groups", "padding_mode"),
    [
        (3, 2, 1, 1, "zeros"),
        (2, 2, 0, 1, "zeros"),
        (1, 2, 0, 1, "zeros"),
        (4, (1, 2, 3), 2, 2, "zeros"),
        (3, 2, 2, 1, "replicate"),
    ],
)
def test_all_phases_at_once(on_hopper, monkeypatch, forget, taps, stride, padding, groups, padding_mode):
    monkeypatch.setattr(forward, "is_faster", lambda first, second: True)
    x, w = (2, 7, 21, 36, groups * 24), (groups * 40, taps, taps, taps, 24)
    options = {"stride": stride, "padding": padding, "groups": groups, "padding_mode": padding_mode}
    check_gradients(on_hopper, x, w, bias=True, **options)
    dy, filters = (
        rt.empty(shape, BF16, on_hopper[0]) for shape in (reference(np.ones(x), np.ones(w), **options).shape, w)
    )
    assert "all phases at once" in rt.plan(rt.conv3d_backward_data, dy, filters, x, **options).explain()


@pytest.mark.parametrize("groups", [1, 2])
def test_a_width_of_one_is_not_taken_for_a_line_of_pixels(on_hopper, only, groups):
    only(lambda found: [each for each in found if each.row_bytes == 16], gradient_designs)
    shapes, options = (
        ((2, 5, 20, 1, 16), (32, 3, 3, 1, 16 // groups)),
        {"padding": [(1, 1), (1, 1), (0, 0)], "groups": groups},
    )
    check(on_hopper, *shapes, **options)
    check_gradients(on_hopper, *shapes, **options)


@pytest.mark.parametrize(
    ("size", "taps", "channels", "filters", "phasing"),
    [(8, 3, 320, 320, ()), (128, 3, 96, 96, ()), (32, 4, 64, 3, (FilterAxis(7, 2, 1),) * 3)],
    ids=["split", "192 accumulators", "many stages"],
)
def test_designs_with_a_bias_fit_and_keep_their_wgmmas_in_flight(size, taps, channels, filters, phasing):
    layer = Layer(channels, filters, (FilterAxis(taps, 1, 1),) * 3, phasing=phasing)
    design = forward_designs.ranked(layer, (2, size, size, size), 132)[0]
    built = forward.variant_of(design, layer, forward.Form(chunked=not phasing)).build("sm_90a")
    assert not built.kernels["conv3d"].resources.spills
    assert "(C75" not in built.log  # ptxas's remarks on wgmma


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("mode", ["zeros", "replicate", "reflect"])
@pytest.mark.parametrize("channels", [3, 32])
def test_tma_loads_the_history_and_pads_the_depth(on_hopper, only, stack, mode, channels):
    only(having("halo", stack=stack))
    options = {"padding": [(2, 1), (1, 1), (1, 1)], "padding_mode": (mode, "zeros", "zeros")}
    check(on_hopper, (2, 9, 19, 21, channels), (32, 3, 3, 3, channels), addends=True, frames=2, **options)
    check_gradients(on_hopper, (2, 4, 19, 21, channels), (32, 3, 3, 3, channels), **options)


@pytest.mark.parametrize("kind", ["halo", "im2col"])
@pytest.mark.parametrize(("channels", "filters"), [(3, 40), (8, 3), (72, 96)])
def test_tf32_rounds_its_operands_to_nearest(on_hopper, only, kind, channels, filters):
    """Products of one sign would all shrink if the tensor cores truncated them."""
    only(having(kind))
    x, w = abs(normal((2, 4, 19, 21, channels), np.float32)), abs(normal((filters, 3, 3, 3, channels), np.float32, 1))
    residual = abs(normal((2, 4, 19, 21, filters), np.float32, 2))
    operands = {
        name: rt.asarray(each, device=on_hopper[0]) for name, each in {"x": x, "w": w, "residual": residual}.items()
    }
    got = rt.conv3d(**operands, padding=1, precision="tf32", impl="hopper").numpy()
    errors = got / reference(x, w, residual=residual, padding=1) - 1
    assert abs(errors).max() < 2**-10
    assert abs(errors.mean()) < 2**-14


def test_a_channels_first_result_is_written_in_place(on_hopper):
    check(on_hopper, (2, 3, 19, 21, 24), (41, 3, 3, 3, 24), addends=True, first=True, padding=1, activation="silu")
    x, w = (rt.empty(shape, BF16, on_hopper[0]) for shape in ((2, 24, 3, 19, 21), (40, 24, 3, 3, 3)))
    assert "the result passes through" not in rt.plan(rt.conv3d, x, w, layout="NCDHW", impl="hopper").explain()
