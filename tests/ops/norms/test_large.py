"""The norms at the models' sizes, where many blocks run at once. Only a real GPU is quick enough."""

import numpy as np
import pytest
from norms_support import F16, F32, Norm, assert_close, check, check_gradients, first, last, on, operands
from support import BF16, broadcast, normal

import gpurt as rt


@pytest.fixture
def real_gpu(gpu):
    if gpu.internal.is_small:
        pytest.skip("needs a real GPU")
    return gpu


@pytest.mark.parametrize("place", [last, first])
@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [
        ((1, 128, 3, 96, 128), 32, F16),
        ((1, 512, 5, 32, 32), 32, BF16),
        ((2, 32, 32, 48, 48), 32, F16),
        ((2, 320, 4, 4, 4), 320, F32),
        ((1, 32, 31, 63, 65), 1, BF16),
        ((1, 96, 2, 120, 208), None, BF16),
        ((1, 384, 2, 60, 104), None, F32),
        ((1, 1024, 4, 16, 24), None, F16),
        ((2, 5120, 400), None, BF16),
        ((2, 40000, 48), None, BF16),
    ],
    ids=str,
)
def test_the_models_layers(real_gpu, shape, groups, dtype, place):
    arrays, norm = operands(shape, dtype), Norm(groups)
    check((real_gpu, "portable"), norm, arrays, place)
    check_gradients((real_gpu, "portable"), norm, arrays, place)


@pytest.mark.parametrize("groups", [32, None])
def test_every_run_gives_the_same_bits(real_gpu, groups):
    given, runs = on(real_gpu, last, operands((1, 128, 3, 96, 128), F32)), set()
    for _ in range(4):
        y, out = Norm(groups)(**given), [rt.empty(each.shape, F32, real_gpu) for each in given.values()]
        Norm(groups).gradients(None, out, y, **given)
        runs.add(b"".join(each.numpy().tobytes() for each in (y, *out)))
    assert len(runs) == 1


@pytest.mark.usefixtures("most_of_the_gpu")
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (0, 1, 2, 3)], ids=["last", "first"])
@pytest.mark.parametrize("groups", [32, None])
def test_past_four_billion_elements(real_gpu, groups, order):
    """x and dy repeat a small frame, so each frame of a result is the small problem's."""
    if real_gpu.info.memory_bytes < 40 << 30:
        pytest.skip("needs 40 GiB on the GPU")
    frames, norm, small = 140_000, Norm(groups), operands((1, 128, 1, 256), BF16)
    shape, small_dy = (1, 128, frames, 256), normal((1, 128, 1, 256), BF16, 9)

    def repeated(frame):
        stored = rt.empty([shape[axis] for axis in order], BF16, real_gpu)
        array = rt.Array(stored.internal.transpose(np.argsort(order).tolist()))
        array.copy_from(broadcast(first(frame, real_gpu), shape))
        return array

    def check_frames(got, expected):
        for frame in (0, frames // 2 + 1, frames - 1):
            assert_close(got[:, :, frame : frame + 1], expected, 1e-4)

    given, unwritten = on(real_gpu, first, small) | {"x": repeated(small["x"])}, np.full_like(small_dy, np.nan)
    check_frames(norm(**given, out=(out := repeated(unwritten))), norm.expected(**small))
    dy = repeated(small_dy)
    check_frames(norm(**given, shift=dy, out=out), norm.expected(**small, shift=small_dy))
    sums = [rt.empty(128, F32, real_gpu) for _ in range(2)]
    norm.gradients(None, [out, *sums], dy, **given)
    dx, *expected_sums = norm.expected_gradients(small_dy, **small)
    check_frames(out, dx)
    for got, expected in zip(sums, expected_sums, strict=True):
        assert_close(got, frames * expected, 1e-3)
