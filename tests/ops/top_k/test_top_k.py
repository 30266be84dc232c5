"""Every method against a stable sort, bit for bit."""

import numpy as np
import pytest

import gpurt as rt
from gpurt import dtypes
from gpurt.ops.top_k import TOP_K, batches, describe

ORDERED = [dtype.name for dtype in dtypes.ALL if dtype.kind in "iuf" and dtype is not dtypes.E8M0]


def bits(x):
    return x.view(f"u{x.itemsize}")


def stable_order(x, axis, largest):
    if x.dtype.kind in "iu":
        return np.argsort(~x if largest else x, axis, kind="stable")
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float64)
    nan, numbers = np.isnan(wide), np.where(np.isnan(wide), 0, wide)
    return np.lexsort((-numbers, ~nan) if largest else (numbers, nan), axis)


def poisoned_like(x, device):
    return rt.asarray(np.full(x.shape, 0x5B, bits(x).dtype).view(x.dtype), device=device)


def check(runner, x, k, axis=-1, largest=True, view=lambda array: array, run=None):
    device, impl = runner
    indices = stable_order(view(x), axis, largest).take(range(k), axis)
    values = np.take_along_axis(view(x), indices, axis)
    given, out = view(rt.asarray(x, device=device)), (poisoned_like(values, device), poisoned_like(indices, device))
    if run:
        run(describe(given, k)[1], tuple(each.internal for each in out), device.stream().internal)
        device.synchronize()
    else:
        rt.top_k(given, k, axis=axis, largest=largest, out=out, impl=impl)
    np.testing.assert_array_equal(out[1].numpy(), indices, strict=True)
    np.testing.assert_array_equal(bits(out[0].numpy()), bits(values))


def any_bits(dtype, *shape):
    dtype = dtypes.resolve(dtype).numpy
    x = np.random.default_rng(shape).integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
    sign = 1 << 8 * dtype.itemsize - 1
    bits(x)[..., 1:7] = np.array([sign, 0, sign, sign - 1, 2 * sign - 1, 1], bits(x).dtype)
    if dtype.kind not in "iu":
        x[..., 7:10] = [np.inf, np.nan, -np.inf]
    return x


def hard_rows(length):
    """Random, all equal, rising, falling, few values, mostly masked, and any bits."""
    rng, ramp = np.random.default_rng(length), np.arange(length)
    masked = np.where(rng.random(length) < 3 / length, 1, -np.inf)
    rows = [rng.standard_normal(length), 0 * ramp, ramp, -ramp, rng.integers(0, 3, length), masked]
    return np.stack([*np.float32(rows), any_bits("float32", length)])


@pytest.mark.parametrize(
    ("length", "k"),
    [(13, 7), (128, 8), (509, 5), (100, 100), (3001, 300), (20000, 50), (70001, 600), (4500, 4500), (5001, 2100)],
)
def test_hard_rows(runner, length, k):
    check(runner, hard_rows(length), k, largest=k != 5)


@pytest.mark.every_chip
def test_each_warp_size(runner):
    check(runner, hard_rows(500), 8)
    check(runner, hard_rows(9001), 20, largest=False)


@pytest.mark.parametrize("dtype", ORDERED)
@pytest.mark.parametrize("impl", ["numpy", "portable"])
def test_every_type(dtype, impl):
    device = rt.device("cpu" if impl == "numpy" else None)
    for largest in (True, False):
        check((device, impl), any_bits(dtype, 1, 500), 490, largest=largest)


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(("length", "k"), [(60, 1), (30, 30), (256, 12), (40000, 9), (300000, 2100)])
def test_every_size_of_element(runner, dtype, length, k):
    check(runner, any_bits(dtype, 2, length), k)


@pytest.mark.parametrize(("length", "k"), [(9000, 40), (70000, 2100)])
def test_the_autotuners_candidates(length, k):
    x, device = hard_rows(length)[[0, 4]], rt.device()
    found = list(TOP_K.implementations["portable"].runners(describe(rt.asarray(x, device=device), k)[0]))
    assert len({each.name for each in found}) == len(found) > 1
    for each in found:
        check((device, None), x, k, run=each)


@pytest.mark.parametrize(
    ("view", "axis"),
    [
        (lambda x: x, 0),
        (lambda x: x, -2),
        (lambda x: x[::-1, 1::2, ::-3], 2),
        (lambda x: x[:, :5, 1:], -1),
        (lambda x: x[::-1, 0, 1:37], 1),
        (lambda x: x[2, 3], 0),
    ],
)
def test_axes_and_strides(runner, view, axis):
    check(runner, any_bits("float32", 7, 9, 40), 6, axis, view=view)


@pytest.mark.parametrize("limit", [1, 1000, 6000])
def test_scratch_is_bounded(monkeypatch, limit):
    monkeypatch.setattr(batches, "SCRATCH_BYTES", limit)
    x, device, asked = any_bits("float32", 3, 40, 11), rt.device(), []
    check((device, "portable"), x, 7, axis=1)
    given = rt.asarray(x, device=device)
    with rt.allocator(lambda nbytes, stream: asked.append(nbytes) or device.allocate(nbytes)):
        results = rt.top_k(given, 7, axis=1, impl="portable")
    planned = rt.plan(rt.top_k, given, 7, axis=1, impl="portable").workspace_bytes
    assert 0 < sum(asked) - sum(each.nbytes for each in results) == planned <= max(limit, 4 * 40 + 12 * 7)


@pytest.mark.parametrize(
    "problems",
    [
        [
            ((rows, length), k)
            for rows, length, k in zip(range(2, 40, 5), range(20, 500, 61), [5, 6, 7, 8] * 2, strict=True)
        ],
        [((2 + step, 9000 + 1001 * step), 40 + step) for step in range(5)],
        [((2, rows, 128), 8) for rows in range(2, 20, 3)],
    ],
    ids=["short rows", "long rows", "three axes"],
)
def test_one_script_serves_many_shapes_and_ks(problems):
    for shape, k in problems:
        check((rt.device(), "portable"), any_bits("float32", *shape), k)
    assert sum(map(len, TOP_K.call.__self__.scripts.values())) == 1


def test_k_may_be_a_numpy_array(runner):
    check(runner, hard_rows(13), np.array(7))


def test_rows_4_gb_apart():
    flat = np.zeros(2**30 + 9000, np.float32)  # only the pages that are touched exist
    memory = np.lib.stride_tricks.as_strided(flat, (2, 9000), (2**32, 4))
    memory[...] = hard_rows(9000)[[2, 0]]
    for length in (100, 9000):
        _, indices = rt.top_k(memory[:, :length], 8, impl="portable")
        np.testing.assert_array_equal(indices.numpy(), stable_order(memory[:, :length], 1, True)[:, :8])


def test_a_graph_reads_new_data(gpu):
    rows, stream = hard_rows(20000), gpu.stream()
    x = rt.asarray(rows[:1], device=gpu)
    out = rt.top_k(x, 50)
    with stream.capture() as graph:
        rt.top_k(x, 50, out=out, stream=stream)
    for row in rows[1:3]:
        x.copy_from(row[None])
        graph.launch()
        np.testing.assert_array_equal(out[1].numpy()[0], stable_order(row, 0, True)[:50])


@pytest.mark.parametrize(("shape", "k"), [((3, 5), 0), ((0, 5), 2), ((3, 0), 0), ((2, 50000), 0)])
def test_empty_results(runner, shape, k):
    values, indices = rt.top_k(rt.zeros(shape, "float32", runner[0]), k, impl=runner[1])
    assert values.shape == indices.shape == (shape[0], k)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (np.ones(4), {"k": 5}, ValueError, "k is 5; use 0 to 4"),
        (np.ones(4), {"k": -1}, ValueError, "k is -1"),
        (np.ones(4), {"k": 1.0}, TypeError, "k must be an integer"),
        (np.ones(4), {"k": 1, "axis": 1}, ValueError, "axis is 1"),
        (np.ones(()), {"k": 1}, ValueError, r"x has shape \(\)"),
        (np.ones(4), {"k": 1, "largest": "no"}, TypeError, "largest must be True or False"),
        (np.ones(4, bool), {"k": 1}, TypeError, "x is bool"),
        (np.ones(4, "c8"), {"k": 1}, TypeError, "x is complex64"),
        (np.ones(4), {"k": 1, "out": np.ones(1)}, TypeError, "out must be a tuple"),
        (np.ones(4), {"k": 1, "out": (np.ones(1), np.ones(1, "i4"))}, TypeError, "out's indices is int32"),
    ],
)
def test_bad_arguments(x, options, error, message):
    with pytest.raises(error, match=message):
        rt.top_k(x, **options)
