import numpy as np
import pytest
from convolutions import TO_NCDHW, channels_first_in_memory, check, random_geometry, reference, skip_on_hopper
from matmul_support import assert_close, sum_error
from support import BF16, in_torch, normal, poisoned

import gpurt as rt
from gpurt.ops.conv3d import slabs


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32], ids=["bf16", "f16", "f32"])
def test_types(convolver, dtype):
    skip_on_hopper(convolver, dtype is np.float32)
    check(convolver, (2, 4, 7, 9, 24), (136, 3, 3, 3, 24), dtype, padding=1)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "leaky_relu", ("leaky_relu", -0.3)], ids=str)
def test_bias_residual_and_activation(convolver, activation):
    check(convolver, (1, 3, 5, 11, 8), (20, 2, 3, 3, 8), addends=True, padding=1, activation=activation)


@pytest.mark.parametrize("part", range(10))
def test_random_geometries(convolver, part):
    rng = np.random.default_rng((9, part))
    for seed in range(2 if convolver[0].internal.is_small else 15):
        *shapes, options = random_geometry(rng, thin=convolver[1] != "hopper")
        options["layout"] = str(rng.choice(["NDHWC", "NCDHW"]))
        check(convolver, *shapes, addends=seed % 2, first=rng.random() < 0.5, seed=seed, **options)


@pytest.mark.parametrize(
    ("x", "w"),
    [
        ((0, 2, 2, 2, 8), (8, 1, 1, 1, 8)),
        ((1, 2, 2, 2, 8), (0, 1, 1, 1, 8)),
        ((1, 2, 2, 2, 0), (8, 2, 1, 1, 0)),
        ((1,) * 5, (1,) * 5),
    ],
)
def test_edges(convolver, x, w):
    skip_on_hopper(convolver, 0 in x + w)
    check(convolver, x, w, addends=True)


def test_depthwise_groups_do_not_mix(convolver):
    skip_on_hopper(convolver, True)
    device, impl = convolver
    x, w = normal((1, 4, 4, 4, 12), BF16), normal((12, 3, 3, 3, 1), BF16, 1)
    x[..., 5] = np.nan
    out = rt.conv3d(rt.asarray(x, device=device), rt.asarray(w, device=device), padding=1, groups=12, impl=impl).numpy()
    assert np.isnan(out).any(axis=(0, 1, 2, 3)).nonzero()[0].tolist() == [5]


@pytest.mark.parametrize(
    ("padding", "pairs"), [("same", [(0, 1), (1, 1), (1, 2)]), ("valid", 0), ([2, (0, 1), 1], [(2, 2), (0, 1), (1, 1)])]
)
def test_the_ways_to_give_padding(padding, pairs):
    x, w = normal((1, 4, 7, 9, 2), np.float32), normal((3, 2, 3, 4, 2), np.float32, 1)
    assert_close(
        rt.conv3d(x, w, stride=(1, 2, 1), padding=padding), reference(x, w, stride=(1, 2, 1), padding=pairs), 1e-4
    )


def test_a_padding_in_an_array_is_read_on_every_call(convolver):
    for padding in ([(1, 0), (0, 1), (1, 1)], [(0, 1), (1, 0), (2, 0)]):
        check(convolver, (1, 3, 4, 5, 8), (8, 2, 2, 2, 8), padding=np.array(padding))


@pytest.mark.parametrize("layout", ["NDHWC", "NCDHW"])
@pytest.mark.parametrize("first", [False, True])
def test_the_result_follows_the_memory_order_of_x(layout, first):
    x, w = np.ones((2, 3, 4, 5, 6), "f4"), np.ones((7, 1, 1, 1, 6), "f4")
    x, axes = channels_first_in_memory(x) if first else x, TO_NCDHW if layout == "NCDHW" else range(5)
    out = rt.conv3d(x.transpose(axes), w.transpose(axes), layout=layout)
    assert np.argsort(out.strides).tolist() == np.argsort(x.transpose(axes).strides).tolist()


@pytest.mark.parametrize("operand", ["x", "w", "residual", "out"])
@pytest.mark.parametrize("view", [np.s_[..., 8:16], np.s_[::-1, :, ::-1, :, 1:17:2]], ids=["padded", "scattered"])
def test_any_strides(convolver, operand, view):
    device, impl = convolver
    shapes = {"x": (2, 4, 5, 6, 8), "w": (8, 2, 2, 2, 8), "residual": (2, 3, 4, 5, 8), "out": (2, 3, 4, 5, 8)}
    values = {name: normal(shape, BF16, seed) for seed, (name, shape) in enumerate(shapes.items())}
    arrays = {name: rt.asarray(each.copy(), device=device) for name, each in values.items()}
    whole = poisoned((*shapes[operand][:4], 24), BF16, device)
    arrays[operand] = whole[view]
    arrays[operand].copy_from(values[operand])
    assert_close(
        rt.conv3d(**arrays, impl=impl), reference(values["x"], values["w"], None, values["residual"]), sum_error(64)
    )
    assert np.isnan(whole.numpy()).sum() == whole.size * 2 // 3


def test_out_may_be_the_residual_and_a_graph_replays(convolver):
    device, impl = convolver
    x, w, y = normal((1, 3, 4, 5, 3), BF16), normal((8, 1, 3, 3, 3), BF16, 1), normal((1, 3, 2, 3, 8), BF16, 2)
    there = [rt.asarray(each.copy(), device=device) for each in (x, w, y)]
    with device.stream().capture() as graph:
        rt.conv3d(*there[:2], residual=there[2], out=there[2], impl=impl)
    graph.launch()
    assert_close(there[2], reference(x, w, None, y), sum_error(27))


@pytest.mark.parametrize(
    ("limit", "value"), [("SLAB_BYTES", 6000), ("SLAB_BYTES", 700), ("SLAB_PIXELS", 50), ("SLAB_PIXELS", 3)]
)
@pytest.mark.parametrize("padding_mode", ["zeros", "replicate"])
def test_slabs_meet_without_seams(device, monkeypatch, forget, limit, value, padding_mode):
    monkeypatch.setattr(slabs, limit, value)
    options = {"stride": (1, 2, 1), "padding": [(4, 0), (1, 1), (0, 4)], "padding_mode": padding_mode}
    check((device, "portable"), (2, 3, 5, 3, 8), (8, 2, 3, 2, 8), addends=True, first=limit == "SLAB_BYTES", **options)


@pytest.mark.parametrize("operand", ["x", "out"])
@pytest.mark.parametrize("outer", [(5, 1), (1, 5)], ids=["batch", "sample"])
def test_offsets_past_four_gigabytes(convolver, operand, outer):
    """On the host, the gaps are never mapped."""
    device, impl = convolver
    values = {
        "x": normal((*outer, 2, 2, 8), BF16),
        "w": normal((8, 3, 1, 1, 8), BF16, 1),
        "out": normal((*outer, 2, 2, 8), BF16),
    }
    arrays = {name: rt.asarray(each.copy(), device=device) for name, each in values.items()}
    arrays[operand] = device.allocate(10 << 30).view((5, 1 << 30), BF16)[:, :32].reshape(values[operand].shape)
    arrays[operand].copy_from(values[operand])
    padding = [(1, 1), (0, 0), (0, 0)]
    assert_close(
        rt.conv3d(**arrays, padding=padding, impl=impl),
        reference(values["x"], values["w"], padding=padding),
        sum_error(24),
    )


def test_scratch_is_bounded_and_is_what_the_plan_says(device):
    def plan(x, w, **options):
        return rt.plan(rt.conv3d, rt.empty(x, BF16, device), rt.empty(w, BF16, device), impl="portable", **options)

    assert plan((1, 3, 5, 5, 32), (32, 3, 3, 3, 32)).workspace_bytes == 0
    wide = plan((8, 384, 3, 34, 34), (384, 384, 3, 3, 3), layout="NCDHW")
    assert wide.workspace_bytes == 2 * 384 * (8 * 3 * 34 * 34 + 8 * 32 * 32 + 384 * 27)
    assert ("the matrix unit" in wide.explain()) == bool(device.info.matrix_types)
    assert (
        plan((1, 128, 43, 720, 1280), (128, 128, 3, 3, 3), padding=(0, 1, 1), layout="NCDHW").workspace_bytes < 1 << 30
    )


def test_a_layer_whose_im2col_would_pass_four_billion_elements(torch, gpu):
    if gpu.internal.is_small:
        pytest.skip("needs a real GPU")
    x, w = (
        torch.randn(shape, dtype=torch.bfloat16, device=in_torch(torch, gpu))
        for shape in ((1, 19, 146, 258, 256), (256, 3, 3, 3, 256))
    )
    out = rt.conv3d(x, w)
    for corner, window in (
        (np.s_[:, :1, :2, :3], np.s_[:, :3, :4, :5]),
        (np.s_[:, -1:, -2:, -3:], np.s_[:, -3:, -4:, -5:]),
    ):
        assert_close(out[corner], reference(rt.asarray(x[window]).numpy(), rt.asarray(w).numpy()), sum_error(6912))


@pytest.mark.filterwarnings("ignore:Using padding")
def test_it_matches_pytorch(torch):
    x, w, bias = torch.randn(2, 6, 5, 8, 9), torch.randn(4, 3, 2, 3, 4), torch.randn(4)
    for options in ({"padding": "same", "dilation": (2, 1, 1)}, {"stride": (1, 2, 3), "padding": (0, 1, 2)}):
        got = torch.from_dlpack(rt.conv3d(x, w, bias, groups=2, layout="NCDHW", **options))
        torch.testing.assert_close(got, torch.conv3d(x, w, bias, groups=2, **options), rtol=0, atol=1e-4)
