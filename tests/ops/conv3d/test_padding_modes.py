import numpy as np
import pytest
from convolutions import check, check_gradients, random_geometry, skip_on_hopper

from gpurt.ops.conv3d import slabs

MIXED = ("replicate", "zeros", "reflect")


@pytest.mark.parametrize("mode", ["reflect", pytest.param(MIXED, id="mixed", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("size", "padding", "stride"),
    [((4, 9, 11), [(2, 0), (1, 1), (1, 2)], 1), ((3, 4, 2), [(2, 2), (3, 3), (1, 1)], (2, 3, 1))],
    ids=["usual", "longest"],
)
def test_the_three_ops(convolver, mode, size, padding, stride):
    shapes, options = ((2, *size, 8), (8, 3, 3, 3, 8)), {"padding": padding, "stride": stride, "padding_mode": mode}
    check(convolver, *shapes, **options)
    check_gradients(convolver, *shapes, **options)


@pytest.mark.full
def test_depthwise_layers_reflect(convolver):
    skip_on_hopper(convolver, True)
    check(convolver, (1, 3, 4, 3, 8), (8, 3, 3, 3, 1), groups=8, padding=[(2, 2)] * 3, padding_mode="reflect")


def test_an_axis_of_one_element_may_go_unpadded(convolver):
    check(convolver, (1, 1, 4, 5, 8), (8, 1, 3, 3, 8), padding=[(0, 0), (1, 1), (1, 1)], padding_mode="reflect")


@pytest.mark.parametrize("pixels", [12, pytest.param(1, marks=pytest.mark.full)])
def test_slabs_cover_what_they_reflect(convolver, monkeypatch, forget, pixels):
    monkeypatch.setattr(slabs, "SLAB_PIXELS", pixels)
    shapes = (1, 5, 3, 3, 8), (8, 2, 1, 2, 8)
    options = {"padding": [(4, 3), (0, 2), (1, 1)], "stride": (1, 2, 2), "padding_mode": "reflect"}
    check(convolver, *shapes, **options)
    check_gradients(convolver, *shapes, **options)


@pytest.mark.parametrize("seed", range(8))
def test_random_modes_on_hopper(on_hopper, seed):
    rng = np.random.default_rng((17, seed))
    (samples, *size, channels), w, options = random_geometry(rng, thin=False, room=20)
    options["padding_mode"] = rng.choice(["zeros", "replicate", "reflect"], 3).tolist()
    x = (samples, *np.maximum(size, 4), channels)
    check(on_hopper, x, w, addends=True, **options)
    check_gradients(on_hopper, x, w, **options)
