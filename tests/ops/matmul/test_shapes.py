import itertools

import numpy as np
import pytest
from matmul_support import assert_close, exact, sum_error
from support import BF16, normal, poisoned

import gpurt as rt
from gpurt.ops.matmul import batches, recipes

LAYOUTS = ["dense", "transposed", "padded", "stepped", "reversed", "broadcast"]


def laid_out(device, shape, dtype, layout, seed):
    """An Array and its values. Whatever lies between its elements is NaN."""
    values = normal(shape, dtype, seed)
    if layout == "broadcast":
        values = np.broadcast_to(values[:1], shape)
        return rt.Array(rt.asarray(values[:1].copy(), device=device).internal.broadcast(shape)), values
    if layout == "transposed":
        return rt.asarray(values.T.copy(), device=device).T, values
    keys = {
        "dense": slice(None),
        "padded": slice(1, -2),
        "stepped": slice(None, None, 2),
        "reversed": slice(None, None, -1),
    }
    whole = np.full([{"padded": size + 3, "stepped": 2 * size}.get(layout, size) for size in shape], np.nan, dtype)
    whole[key := (keys[layout],) * len(shape)] = values
    return rt.asarray(whole, device=device)[key], values


def check(engine, a_shape, b_shape, dtype, layouts=("dense",) * 3):
    device, impl = engine
    (a, left), (b, right) = (
        laid_out(device, *each) for each in ((a_shape, dtype, layouts[0], 0), (b_shape, dtype, layouts[1], 1))
    )
    expected = np.asarray(exact(left) @ exact(right))
    out = laid_out(device, expected.shape, dtype, layouts[2], 2)[0] if expected.shape else poisoned((), dtype, device)
    out.copy_from(np.nan)
    assert rt.matmul(a, b, out=out, impl=impl) is out
    assert_close(out, expected, sum_error(a_shape[-1], dtype))


def small_shapes(sizes, batches):
    for m, k, n in itertools.product(sizes, repeat=3):
        lefts = [(k,)] * (m == 1) + [(*batch, m, k) for batch in batches]
        rights = [(k,)] * (n == 1) + [(*batch, k, n) for batch in batches]
        yield from itertools.product(lefts, rights)


@pytest.mark.full
def test_every_small_shape(engine):
    sizes = (0, 1, 3) if engine[1] == "portable" else (0, 1, 2, 5)
    for a_shape, b_shape in small_shapes(sizes, [(), (1,), (2,)]):
        check(engine, a_shape, b_shape, np.float32)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [np.float32, np.float16], ids=["f32", "f16"])
def test_every_small_shape_in_every_pair_of_layouts(library, dtype):
    outs = itertools.cycle(LAYOUTS[:-1])
    for a_shape, b_shape in small_shapes((1, 3), [(), (2,)]):
        for layouts in itertools.product(LAYOUTS, repeat=2):
            check(library, a_shape, b_shape, dtype, (*layouts, next(outs)))


@pytest.mark.parametrize(
    "layouts", [("dense", "transposed", "dense"), ("transposed", "padded", "stepped")], ids="-".join
)
def test_several_tiles_with_ragged_edges(engine, layouts):
    check(engine, (2, 150, 75), (2, 75, 139), BF16, layouts)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((2, 1, 3, 4), (5, 4, 2)), ((2, 3, 1, 4), (4, 2)), ((4,), (2, 3, 4, 5)), ((0, 2, 3), (3, 2))],
)
@pytest.mark.parametrize("layout", ["dense", "transposed", "padded"])
def test_batch_axes_broadcast(engine, a_shape, b_shape, layout):
    check(engine, a_shape, b_shape, np.float32, (layout,) * 3)


@pytest.mark.parametrize("dtype", [np.float64, np.complex64, np.complex128])
def test_wide_types(device, dtype):
    def draw(*shape, seed):
        values = normal(shape, np.float64, seed) / 3 + (
            1j * normal(shape, np.float64, seed + 9) if dtype != np.float64 else 0
        )
        return values.astype(dtype)

    a, b, c, bias = draw(2, 7, 33, seed=0), draw(5, 33, seed=1).T, draw(7, 5, seed=2), draw(5, seed=3)
    alpha, beta = (0.3, -1.1) if dtype is np.float64 else (0.3 + 2j, -1.1j)
    there = [rt.asarray(each, device=device) for each in (a, b, c, bias)]
    assert_close(rt.matmul(*there[:2]), exact(a) @ exact(b), 4 * sum_error(33, dtype))
    got = rt.matmul(*there[:2], c=there[2], bias=there[3], alpha=alpha, beta=beta)
    assert_close(got, alpha * exact(a) @ exact(b) + beta * exact(c) + exact(bias), 16 * sum_error(33, dtype))


def test_transposed_and_sliced_operands_go_in_without_a_copy(library):
    device, impl = library
    a, b = rt.zeros((3, 64, 48), BF16, device), rt.zeros((80, 72), BF16, device)
    explained = rt.plan(rt.matmul, a.mT[:, 8:], b[:, 8:].T, impl=impl).explain()
    assert "copied" not in explained


def test_large_odd_products_are_aligned_first(library, monkeypatch):
    device, impl = library
    monkeypatch.setattr(recipes, "WORTH_ALIGNING_VOLUME", 0)
    a, b = rt.zeros((41, 64), BF16, device), rt.zeros((64, 77), BF16, device)
    explained = rt.plan(rt.matmul, a, b, impl=impl).explain()
    assert ("a is copied" in explained, "b is copied" in explained) == (False, True)
    check(library, (41, 64), (64, 77), BF16)


@pytest.mark.parametrize(("n", "layout"), [(77, "dense"), (76, "transposed"), (74, "padded")])
def test_a_large_result_with_odd_rows_is_written_in_place(library, monkeypatch, n, layout):
    device, impl = library
    for module, name in (
        (recipes, "WORTH_ALIGNING_VOLUME"),
        (batches, "WORTH_STAGGERING_ROWS"),
        (batches, "WORTH_STAGGERING_SIZE"),
    ):
        monkeypatch.setattr(module, name, 0)
    a, b, bias = (rt.asarray(normal(shape, BF16), device=device) for shape in ((43, 35), (35, n), (n,)))
    assert "staggered" in rt.plan(rt.matmul, a, b, impl=impl).explain()
    check(library, (43, 35), (35, n), BF16, (layout, layout, "padded" if layout == "padded" else "dense"))
    assert_close(rt.matmul(a, b, bias=bias, impl=impl), exact(a) @ exact(b) + exact(bias), sum_error(35))


def test_real_sizes(engine):
    if engine[0].internal.is_small:
        pytest.skip("needs a real GPU")
    check(engine, (1000, 777), (777, 1501), BF16)
    check(engine, (600, 512), (512, 4099), BF16, ("dense", "transposed", "dense"))
    check(engine, (70_000, 2, 8), (70_000, 8, 8), np.float16)


def test_a_result_past_2_to_the_32_elements(engine):
    device, impl = engine
    if device.internal.is_small:
        pytest.skip("needs a real GPU")
    a, b = normal((66_000, 16), BF16), normal((16, 66_000), BF16, 1)
    out = rt.matmul(rt.asarray(a, device=device), rt.asarray(b, device=device), impl=impl)
    assert_close(out[::-997, ::-991], exact(a[::-997]) @ exact(b[:, ::-991]), sum_error(16))
