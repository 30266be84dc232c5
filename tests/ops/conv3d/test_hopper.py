"""Every design of the Hopper kernel, not only those that the cost model would pick for small tests."""

import numpy as np
import pytest
from convolutions import check, random_geometry, reference
from support import BF16, normal

import gpurt as rt
from gpurt.ops.conv3d import CONV3D
from gpurt.ops.conv3d.hopper import forward_designs as designs


@pytest.fixture
def only(monkeypatch):
    """Narrows the ranking with a function of it."""
    ranked = designs.ranked

    def narrow(choose):
        CONV3D.choose.cache_clear()
        monkeypatch.setattr(designs, "ranked", lambda *arguments: choose(ranked(*arguments)))

    yield narrow
    CONV3D.choose.cache_clear()


def having(kind, **fields):
    return lambda found: [each for each in found if each.kind.name == kind and fields.items() <= each._asdict().items()]


@pytest.mark.parametrize("kind", ["squares", "gathered", "runs"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("channels", "row_bytes"), [(16, 32), (96, 64), (72, 128)])
def test_each_loader_and_row_size(on_hopper, only, kind, stride, channels, row_bytes):
    only(having(kind, row_bytes=row_bytes, split=1))
    options = {"stride": stride, "padding": 1, "padding_mode": "replicate" if kind == "gathered" else "zeros"}
    check(on_hopper, (2, 3, 19, 21, channels), (40, 3, 3, 3, channels), addends=True, **options)


@pytest.mark.parametrize("split", [2, 3, 4, 6, 8])
def test_blocks_that_share_a_tile(on_hopper, only, split):
    only(having("squares", split=split))
    check(on_hopper, (1, 3, 8, 9, 64), (24, 3, 3, 3, 64), addends=True, padding=1, activation="relu")


@pytest.mark.parametrize("kind", ["squares", "gathered", "runs"])
def test_blocks_that_take_many_tiles(on_hopper, only, kind):
    only(having(kind, filters=8, patches=1, split=1, stack=1))
    padding_mode = "replicate" if kind == "gathered" else "zeros"
    check(on_hopper, (2, 3, 40, 48, 16), (40, 3, 2, 2, 16), padding=[(4, 2), (1, 1), (0, 1)], padding_mode=padding_mode)


@pytest.mark.parametrize("kind", ["squares", "gathered"])
@pytest.mark.parametrize(("channels", "filters", "planes"), [(3, 32, 3), (32, 32, 3), (96, 3, 3), (16, 70, 2)])
def test_sweeps_through_the_depth(on_hopper, only, kind, channels, filters, planes):
    only(having(kind, stack=planes, patches=2))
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
