"""Copies and conversions. On the cpu device the kernels are called directly, since its arrays use NumPy."""

import numpy as np
import pytest
from support import BF16, FP8, copy_by_kernel, normal

import gpurt as rt
from gpurt import dtypes

SMALL = [*FP8, "bfloat16", "float16"]


def by_kernel(source, dtype, order="C"):
    target = rt.asarray(np.full(source.shape, 7, dtype, order), device=source.device)
    copy_by_kernel(target, source)
    return target.numpy()


def assert_same_bits(got, expected):
    """Any NaN will do for a NaN."""
    nan = expected != expected
    np.testing.assert_array_equal(got != got, nan)
    assert got[~nan].tobytes() == expected[~nan].tobytes()


def every_code(name):
    dtype = np.dtype(name)
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def hard_cases(name, wide):
    """Every value of the type, every tie between two, and the neighbours of both."""
    values = np.unique(every_code(name).astype(np.float64))
    values = values[np.isfinite(values)]
    beyond = values[-1] + (values[-1] - values[-2]) * np.array([0.5, 1, 2])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, beyond, -beyond, [np.nan, np.inf, -np.inf, -0.0]])
    points = points.astype(wide)
    return np.concatenate([points, np.nextafter(points, wide(np.inf)), np.nextafter(points, wide(-np.inf))])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", SMALL)
class TestSmallFloats:
    def test_every_code_widens_exactly(self, device, name):
        codes = every_code(name)
        assert_same_bits(by_kernel(rt.asarray(codes, device=device), np.float32), codes.astype(np.float32))

    @pytest.mark.parametrize("wide", [np.float32, np.float64])
    def test_rounding_is_bit_exact(self, device, name, wide):
        # A tie's neighbour rounds the same way however near it is. Older ml_dtypes rounds float64 twice.
        expected = hard_cases(name, np.float32).astype(name)
        assert_same_bits(by_kernel(rt.asarray(hard_cases(name, wide), device=device), name), expected)

    def test_conversion_to_another_small_float(self, device, name):
        codes, other = every_code(name), SMALL[SMALL.index(name) - 1]
        expected = codes.astype(np.float32).astype(other)
        assert_same_bits(rt.asarray(codes, device=device).astype(other).numpy(), expected)
        assert_same_bits(by_kernel(rt.asarray(codes, device=device), other), expected)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("int64", "int8"),
        ("uint8", "bfloat16"),
        ("float16", "int32"),
        ("float32", "bool"),
        ("bool", "float64"),
        ("bfloat16", "complex64"),
        ("complex128", "complex64"),
        ("complex128", "complex128"),
    ],
)
def test_other_conversions(device, source, target):
    values = np.array([0, 1, 2.75, 100, 127, 3, 0, 9]).astype(source) * (1 + 2j if source[0] == "c" else 1)
    values = values.astype(source)
    np.testing.assert_array_equal(by_kernel(rt.asarray(values, device=device), target), values.astype(target))


@pytest.mark.parametrize(("source", "top"), [("int32", 30), ("int64", 60)])
def test_a_wide_integer_is_rounded_once(device, source, top):
    tie, step = 2**top + 2 ** (top - 8), 2 ** (top - 7)
    values = rt.asarray(np.array([tie - 1, tie, tie + 1, -tie, -tie - 1], source), device=device)
    assert by_kernel(values, BF16).astype(float).tolist() == [
        2**top,
        2**top,
        2**top + step,
        -(2**top),
        -(2**top) - step,
    ]


def test_any_strides(kernel_device):
    rng = np.random.default_rng(1)
    shapes = [(70, 130), (3, 65, 40), (16, 64), (1,), (2, 3, 2, 2, 3, 2, 2, 3), (5, 1, 9, 16)]
    for shape in shapes * 5:
        host = normal(shape, BF16)
        key = tuple(slice(None, None, int(rng.choice([1, 1, 1, 2, -1]))) for _ in shape)
        axes = rng.permutation(len(shape))
        source = rt.asarray(host, device=kernel_device)[key].transpose(axes)
        for order in "CF":
            np.testing.assert_array_equal(by_kernel(source, BF16, order), host[key].transpose(axes))


def test_copy_from_broadcasts_converts_and_touches_only_its_view(device):
    expected = np.zeros((6, 8), np.float32)
    array = rt.zeros((6, 8), "float32", device)
    for key, values in [
        (np.s_[1:5:2, ::-1], np.arange(8, dtype=np.int16)),
        (np.s_[:, 2], 5),
        (np.s_[4:, :3], normal((3, 2), np.float64).T),
        (np.s_[0], [1, 2, 3, 4, 5, 6, 7, 8]),
    ]:
        expected[key] = values
        array[key].copy_from(values)
        np.testing.assert_array_equal(array.numpy(), expected)
    array.copy_from(rt.asarray(expected[:, :1].astype(np.float16), device=device))
    np.testing.assert_array_equal(array.numpy(), np.tile(expected[:, :1].astype(np.float16), 8))


def test_a_copy_onto_itself_reads_first(device):
    host = normal((300, 300), np.float32)
    array = rt.asarray(host.copy(), device=device)
    array.copy_from(array.T)
    array[1:].copy_from(array[:-1])
    np.testing.assert_array_equal(array.numpy()[1:], host.T[:-1])


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_type_survives_a_round_trip_in_its_memory_order(device, dtype):
    host = np.arange(1, 25).reshape(2, 3, 4).astype(np.float32).astype(dtype.numpy).transpose(1, 2, 0)
    array = rt.asarray(host, device=device)
    assert (array.dtype, array.strides, array.device) == (host.dtype, host.strides, device)
    np.testing.assert_array_equal(array.numpy(), host, strict=True)
    np.testing.assert_array_equal(rt.asarray(array, device="cpu:1").numpy(), host, strict=True)


def test_empty_and_scalar_arrays(device):
    assert rt.zeros((0, 3), "float32", device).astype("bfloat16").T.numpy().shape == (3, 0)
    assert rt.asarray(2.5, "float32", device).astype("float64").numpy() == 2.5


def test_bad_copies(device):
    array = rt.zeros((2, 3), "float32", device)
    with pytest.raises(ValueError, match=r"shape \(2,\) into shape \(2, 3\)"):
        array.copy_from([1, 2])
    with pytest.raises(TypeError, match="imaginary"):
        array.copy_from(1j)
    with pytest.raises(OverflowError):
        rt.asarray([300], "int8", device)
    with pytest.raises(TypeError, match="truth value"):
        bool(array)
    with pytest.raises(TypeError, match="src"):
        array.copy_from("text")
    with pytest.raises(ValueError, match="read-only"):
        rt.asarray(np.broadcast_to(np.float32(0), 3)).copy_from(1)


def test_offsets_past_four_gigabytes(device):
    far = device.allocate(5 * 2**30 + 64).view((5 * 2**24 + 1, 64), "uint8")[:: 2**24]
    values = np.arange(6 * 64).astype(np.uint8).reshape(6, 64)
    copy_by_kernel(far, rt.asarray(values, device=device))
    np.testing.assert_array_equal([row.numpy() for row in far], values)
    np.testing.assert_array_equal(by_kernel(far, np.uint8), values)


def test_copies_that_differ_only_in_alignment_or_type_are_planned_apart(gpu):
    values = np.arange(80, dtype=np.float32)
    source, target = rt.asarray(values, device=gpu), rt.zeros(80, "float16", gpu)
    for into, start in [(0, 0), (0, 1), (1, 0), (0, 0)]:
        target[into : into + 64].copy_from(source[start : start + 64])
        assert target.numpy()[into : into + 64].tolist() == values[start : start + 64].tolist()
    assert source[:64].astype("int16").numpy().tolist() == values[:64].tolist()


def test_a_view_as_another_type_agrees_with_numpy(device):
    values = np.arange(96, dtype=np.uint16).reshape(4, 3, 8)
    array = rt.asarray(values.copy(), device=device)
    parts = [np.s_[:], np.s_[::-1, 1:, 4:], np.s_[..., ::2], np.s_[..., 2:3], np.s_[..., :6], np.s_[0, 0, 0, ...]]
    for part in (*parts, np.s_[:0]):
        for dtype in ("int16", "uint8", "int32", "int64"):
            try:
                expected = values[part].view(dtype)
            except ValueError:
                with pytest.raises(ValueError, match="cannot view uint16"):
                    array[part].view(dtype)
            else:
                np.testing.assert_array_equal(array[part].view(dtype).numpy(), expected, strict=True)
    with pytest.raises(ValueError, match="multiple of 4 bytes"):  # NumPy allows it, but a GPU would fault.
        array[..., 1:7].view("int32")
    array.view("bfloat16")[0, 0, :1].copy_from(1.5)
    assert array.numpy()[0, 0, 0] == 0x3FC0
