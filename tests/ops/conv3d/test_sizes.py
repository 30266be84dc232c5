"""Sizes that change from call to call share a few scripts."""

import itertools

import pytest
from convolutions import check, check_gradients

from gpurt.ops.conv3d import CONV3D, CONV3D_BACKWARD_DATA, CONV3D_BACKWARD_WEIGHT

SIZES = list(itertools.product((2, 3), (3, 4), (4, 7), (5, 10)))


def scripts(op):
    return sum(map(len, op.call.__self__.scripts.values()))


@pytest.fixture
def traced(convolver, forget):
    if convolver[1] == "numpy":
        pytest.skip("NumPy's implementation is not traced")
    if convolver[1] == "cudnn":
        pytest.skip("cuDNN has a plan for each shape")
    return convolver


@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2, "padding": 1}], ids=["plain", "strided"])
def test_a_sweep_of_sizes_makes_few_scripts(traced, options):
    for size in SIZES:
        check(traced, (*size, 8), (8, 3, 3, 3, 8), addends=True, **options)
        check_gradients(traced, (*size, 8), (8, 3, 3, 3, 8), **options)
    assert scripts(CONV3D) == 1
    assert 1 <= scripts(CONV3D_BACKWARD_DATA) <= 4
    assert 1 <= scripts(CONV3D_BACKWARD_WEIGHT) <= 2


@pytest.mark.parametrize("options", [{"frames": 2}, {"upsample": (1, 2, 2)}], ids=["history", "upsample"])
def test_video_layers_make_one_script(traced, options):
    for size in SIZES[::3]:
        check(traced, (*size, 8), (8, 3, 3, 3, 8), padding=1, **options)
    assert scripts(CONV3D) == 1


def test_one_script_serves_each_size_with_its_own_design(on_hopper, forget):
    for size in [(2, 2, 8, 8), (2, 9, 30, 41), (3, 4, 17, 9), (2, 24, 48, 40)]:
        check(on_hopper, (*size, 16), (32, 3, 3, 3, 16), padding=1)
    assert scripts(CONV3D) == 1
