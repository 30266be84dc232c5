"""The transposing kernel, and the choice of its tile. Each case compiles a variant, so few run without --full."""

import numpy as np
import pytest
from support import BF16, copy_by_kernel

import gpurt as rt
from gpurt.runtime.arrays import copy_kernels, transposing
from gpurt.runtime.arrays.elementwise import Walk

PIXELS = 1 << 21


def tiling(width, height, itemsize=2, misalignments=(0, 0)):
    return transposing.choose(Walk((width, height), ((1, width), (height, 1))), (itemsize,) * 2, misalignments)


@pytest.mark.parametrize(
    ("channels", "side"), [(3, 3), (4, 4), (8, 8), (16, 16), (32, 32), (64, 64), (96, 32), (128, 64), (192, 64)]
)
def test_channels_fill_their_tiles_and_move_in_chunks(channels, side):
    for chosen, extents in [(tiling(*each), each) for each in [(channels, PIXELS), (PIXELS, channels)]]:
        assert (chosen.to_run, chosen.source_run, min(chosen.width, chosen.height)) == (8, 8, side)
        assert chosen.tiles(extents) * chosen.width * chosen.height == channels * PIXELS


def test_only_an_aligned_side_moves_in_chunks():
    assert tiling(768, 50257)[2:4] == tiling(768, 4096, misalignments=(0, 2))[2:4] == (8, 1)
    assert tiling(50257, 768)[2:4] == tiling(4096, 768, misalignments=(2, 0))[2:4] == (1, 8)


def test_small_copies_and_tiny_matrices_are_left_to_the_elementwise_kernel():
    assert tiling(100, 100) is None
    assert transposing.choose(Walk((3, 4, PIXELS), ((1, 3, 12), (4, 1, 12))), (2, 2), (0, 0)) is None


@pytest.fixture
def must_transpose(monkeypatch):
    copy_kernels._plans.clear()
    monkeypatch.setattr("gpurt.runtime.arrays.elementwise.plan", lambda *_: pytest.fail("it was copied elementwise"))


def case(name, source_shape, source_key, target_shape, target_key, source="uint16", target=None, quick=False):
    """The target's view gets the source's, with its last two axes swapped."""
    values = source_shape, source_key, source, target_shape, target_key, target or source
    return pytest.param(*values, id=name, marks=[] if quick else [pytest.mark.full])


S = np.s_
CASES = [
    case("cut chunks", (3, 136, 208), S[1:, :131, :203], (2, 210, 136), S[:, :203, :131], quick=True),
    case("misaligned source", (184, 251), S[:], (251, 184), S[:], quick=True),
    case("misaligned target", (251, 184), S[:], (184, 251), S[:]),
    case("strided and reversed", (251, 370), S[::-1, ::2], (185, 503), S[::-1, 1::2], quick=True),
    case("from 3 channels", (2, 6008, 3), S[:, :6003], (2, 3, 6016), S[..., :6003], quick=True),
    case("to 3 channels", (2, 3, 6016), S[..., :6003], (2, 6008, 3), S[:, :6003], quick=True),
    case("to 3 of 8 channels", (3, 12000), S[:], (12000, 8), S[:, :3]),
    case("to 3 channels from misaligned planes", (3, 12001), S[:], (12001, 3), S[:]),
    case("from 4 channels", (9000, 4), S[:], (4, 9000), S[:]),
    case("from 6 channels", (9001, 6), S[:], (6, 9008), S[:, :9001]),
    case("to 8 channels", (8, 5000), S[:], (5000, 8), S[:]),
    case("from 16 channels", (3000, 16), S[:], (16, 3000), S[:]),
    case("to 96 channels of a slice", (2, 96, 1024), S[..., 256:768], (2, 600, 96), S[:, 8:520]),
    case("bytes", (208, 176), S[:], (176, 208), S[:], "uint8"),
    case("bytes to 3 channels", (3, 12000), S[:], (12000, 3), S[:], "uint8"),
    case("narrowing", (200, 180), S[:], (180, 200), S[:], "float32", BF16, quick=True),
    case("widening", (12000, 3), S[:], (3, 12000), S[:], "uint8", "float32"),
    case("to bytes", (208, 180), S[:], (180, 208), S[:], "float64", "uint8"),
    case("to the widest", (200, 176), S[:], (176, 200), S[:], "uint8", "complex128"),
    case("the widest", (201, 181), S[:], (181, 201), S[:], "complex128"),
]


@pytest.mark.usefixtures("must_transpose")
@pytest.mark.parametrize(("source_shape", "source_key", "source", "target_shape", "target_key", "target"), CASES)
def test_it_writes_the_targets_view_and_nothing_else(
    device, source_shape, source_key, source, target_shape, target_key, target
):
    top = 2**16 if source == "uint16" else 2**8
    values = np.random.default_rng(0).integers(top, size=source_shape).astype(source)
    expected = np.full(target_shape, 7, target)
    given, whole = rt.asarray(values, device=device), rt.asarray(expected.copy(), device=device)
    copy_by_kernel(whole[target_key], given[source_key].mT)
    expected[target_key] = values[source_key].swapaxes(-1, -2)
    np.testing.assert_array_equal(whole.numpy(), expected)


@pytest.mark.usefixtures("must_transpose")
def test_rows_past_four_gigabytes(device):
    far = device.allocate(5 << 30).view((64, 40 << 20), "uint16")[:, :512]
    values = np.arange(512 * 64, dtype=np.uint16).reshape(512, 64)
    near, back = rt.asarray(values, device=device), rt.zeros((512, 64), "uint16", device)
    copy_by_kernel(far, near.T)
    copy_by_kernel(back, far.T)
    np.testing.assert_array_equal(far[-1].numpy(), values[:, -1])
    np.testing.assert_array_equal(back.numpy(), values)
