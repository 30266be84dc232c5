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
