import numpy as np
import pytest
from support import run_python

import gpurt as rt


def test_devices_are_singletons_found_by_name(device):
    assert rt.device(f" {str(device).upper()} ") is device is rt.device(device)
    assert device in rt.devices()
    assert rt.devices()[-1] is rt.device("cpu")
    assert rt.device() is rt.devices()[0]


def test_the_variable_chooses_the_default(monkeypatch):
    monkeypatch.setenv("GPURT_DEVICE", " CPU:1 ")
    assert rt.empty(1, "int8").device.info.warp_size == 64
    monkeypatch.setenv("GPURT_DEVICE", "tpu")
    with pytest.raises(ValueError, match=r"GPURT_DEVICE is 'tpu'; use one of cuda, .*cpu"):
        rt.device()


@pytest.mark.parametrize("name", ["cuda:99", "hip:99", "cpu:2"])
def test_a_missing_device_is_an_error(name):
    with pytest.raises(rt.DeviceError):
        rt.device(name)


def test_an_unusable_gpu_is_never_silently_replaced_by_the_cpu():
    out = run_python(
        """
        import sys
        sys.modules["cuda"] = None  # as if the extra were not installed
        import gpurt as rt
        rt.backends.cuda.has_hardware = lambda: True
        try:
            rt.device()
        except rt.DeviceError as error:
            print(error)
        print(rt.probe().default_device, rt.device("cpu"))
    """,
        HIP_VISIBLE_DEVICES="",
    )
    assert "a cuda GPU is present" in out
    assert 'pip install ".[cuda]"' in out
    assert out.endswith("None cpu")


FORK = """
    import os, gpurt as rt, support

    def use():
        array = rt.zeros(4, "float32", "{device}")
        support.fill(array, 2)
        return array

    inherited = use() if {used_first} else None
    if os.fork() == 0:
        try:
            del inherited
            print(use().numpy().sum(), flush=True)
        except rt.DeviceError as error:
            print(error, flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
    print(use().numpy().sum())
"""


def test_a_child_forked_after_the_import_can_use_the_device(device):
    assert run_python(FORK.format(device=device, used_first=False)) == "8.0\n8.0"


def test_a_child_forked_after_first_use_gets_a_clear_error_on_a_gpu(device):
    child, parent = run_python(FORK.format(device=device, used_first=True)).splitlines()
    assert child == "8.0" if device.backend == "cpu" else "'spawn'" in child
    assert parent == "8.0"


def test_a_number_is_an_index_among_the_default_devices_kind(device, monkeypatch):
    monkeypatch.setenv("GPURT_DEVICE", str(device))
    assert rt.device(0) is rt.empty(1, "int8", np.int64(0)).device is device
    with pytest.raises(rt.DeviceError, match="there is no"):
        rt.device(1 if device.backend == "cpu" else 99)
    for bad in (-1, True, 0.0):
        with pytest.raises(ValueError, match="device is"):
            rt.device(bad)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (rt.Device, r"gpurt\.device"),
        (lambda: rt.Device(0), r"gpurt\.device"),
        (rt.Event, r"stream\.record"),
        (lambda: rt.Event(rt.Stream()), r"stream\.record"),
    ],
)
def test_a_class_that_users_cannot_construct_says_what_to_type(make, advice):
    with pytest.raises(TypeError, match=advice):
        make()


def test_memory_info(device):
    free, total = device.memory_info()
    assert 0 < free <= total == device.info.memory_bytes
    assert isinstance(device.info, rt.DeviceInfo)


def test_free_memory_falls_by_an_allocation(stand_in):
    before = (device := rt.device("hip:4")).memory_info()[0]
    held = device.allocate(1 << 30)
    assert before - device.memory_info()[0] == held.nbytes


def test_where_a_device_is(stand_in):
    info = rt.device("hip:3").info
    assert (info.uuid, info.pci_bus_id) == ("03030303-0303-0303-0303-030303030303", "0001:a3:02.0")
    assert (rt.device("cpu").info.uuid, rt.device("cpu").info.pci_bus_id) == (None, None)


def test_pytorch_agrees_on_where_a_gpu_is(gpu, torch, torch_gpu):
    theirs = torch.cuda.get_device_properties(torch_gpu)
    assert gpu.info.uuid == str(theirs.uuid)
    assert int(gpu.info.pci_bus_id.split(":")[1], 16) == theirs.pci_bus_id
