"""The sort of a layer's pairs, against NumPy's stable sort."""

import numpy as np
import pytest

import gpurt as rt
from gpurt.ops.moe import routing
from gpurt.runtime import Array


def sort(device, ids, experts):
    with device.stream() as stream:
        _, *results = routing.sort(rt.asarray(ids, device=device).internal, experts, stream.internal)
        return [Array(each).numpy() for each in results]


def check(device, ids, experts):
    keys = np.where((ids >= 0) & (ids < experts), ids, experts).ravel()
    order = np.argsort(keys, kind="stable")
    slots, tokens, sizes = sort(device, ids, experts)
    np.testing.assert_array_equal(slots, np.where(keys < experts, np.argsort(order), -1))
    np.testing.assert_array_equal(tokens, np.where(keys[order] < experts, order // ids.shape[1], -1))
    np.testing.assert_array_equal(sizes, np.bincount(keys, minlength=experts + 1)[:experts])


@pytest.mark.parametrize("experts", [1, 7, 256, 601])
@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (32, 8), (257, 1), (171, 6)], ids=str)
def test_a_stable_sort_that_skips_wild_ids(device, shape, experts):
    check(device, np.random.default_rng(0).integers(-1, experts + 1, shape), experts)


@pytest.mark.parametrize("highest", [-1, 0, 9], ids=["all skipped", "one expert", "many"])
def test_blocks_that_take_several_batches_or_none(device, highest, monkeypatch):
    monkeypatch.setattr(routing, "_MOST_BLOCKS", 4)
    check(device, np.random.default_rng(1).integers(min(highest, 0), highest + 1, (433, 3)), 10)


def test_millions_of_pairs(gpu):
    check(gpu, np.random.default_rng(2).integers(-1, 129, (400_003, 8), np.int32), 128)


def test_scratch_grows_with_the_pairs_alone(device):
    def scratch(tokens, experts):
        x, ids = rt.empty((tokens, 8), "bfloat16", device), rt.empty((tokens, 8), "int32", device)
        up, down = rt.empty((experts, 8, 16), "bfloat16", device), rt.empty((experts, 8, 8), "bfloat16", device)
        return rt.plan(rt.moe, x, up, down, ids, x, impl="portable").workspace_bytes

    few, many = (scratch(2**17, experts) - scratch(2**16, experts) for experts in (8, 4096))
    assert few == many
