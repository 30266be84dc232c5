"""Copies between two GPUs."""

import numpy as np
import pytest
from support import chip, fill, normal, poisoned, stall

import gpurt as rt
from gpurt.runtime.arrays import copies


@pytest.fixture
def peers(gpu, monkeypatch):
    """Two GPUs that reach each other. Any copy through the host then fails the test."""
    others = [each for each in rt.devices() if each.backend == gpu.backend and each is not gpu]
    if not (linked := [each for each in others if each.internal.driver.reaches(gpu.internal.driver)]):
        pytest.skip("needs two GPUs with peer access")
    real = copies.to_numpy
    monkeypatch.setattr(copies, "to_numpy", lambda source: pytest.fail("it went through the host"))
    monkeypatch.setattr(rt.Array, "numpy", lambda array: real(array.internal))
    return gpu, linked[0]


def test_any_layout_and_type_goes_directly(peers):
    values = normal((6, 10), np.float32)
    source = rt.asarray(values, device=peers[0])
    for view in (lambda x: x, lambda x: x.T, lambda x: x[::-2, 1::3], lambda x: x[2, 3], lambda x: x[:0]):
        np.testing.assert_array_equal(rt.asarray(view(source), device=peers[1]).numpy(), view(values))
    target = poisoned((3, 6, 20), np.float16, peers[1])
    target[:, :, ::2].copy_from(source)
    expected = np.full(target.shape, np.nan, np.float16)
    expected[:, :, ::2] = values
    np.testing.assert_array_equal(rt.asarray(target, device=peers[0]).numpy(), expected)


def test_the_copy_is_ordered_on_both_devices(peers):
    (here, there), copied = peers, []
    writer, reader = here.stream(), there.stream()
    source = rt.zeros(1000, "float32", here)
    for value in (1, 2, 3):
        stall(here, writer)
        fill(source, value, writer)
        stall(there, reader)
        with reader:
            copied.append(rt.asarray(source, device=there))
    del source
    fill(rt.empty(1000, "float32", here), 9)  # It may take the same memory.
    here.synchronize()
    assert [set(each.numpy()) for each in copied] == [{1}, {2}, {3}]


def test_a_graph_cannot_copy_between_them(peers):
    source, target = (rt.zeros(4, "float32", each) for each in peers)
    for device in peers:
        with device.stream().capture(), pytest.raises(rt.UnsupportedError, match="between GPUs"):
            target.copy_from(source)


def test_without_peer_access_it_goes_through_the_host(stand_in):
    here, there = chip("gfx942"), chip("gfx1100")
    assert not there.internal.driver.reaches(here.internal.driver)
    assert rt.asarray(rt.asarray([1, 2], "int32", here), device=there).numpy().tolist() == [1, 2]


def test_if_the_driver_refuses_peer_access_it_warns_and_still_copies(stand_in, monkeypatch, caplog):
    def refuse(peer):
        raise rt.DeviceError("too many peers")

    here, there = chip("gfx90a"), chip("gfx908")
    monkeypatch.setattr(there.internal.driver, "enable_peer", refuse)
    monkeypatch.setattr(copies, "_has_peer_access", copies._has_peer_access.__wrapped__)
    assert rt.asarray(rt.asarray([1, 2], "int32", here), device=there).numpy().tolist() == [1, 2]
    assert "go through the host: too many peers" in caplog.text
