"""A binary that is loaded on a device."""

from gpurt.backends.protocol import Function, Packing
from gpurt.runtime.core import memory
from gpurt.runtime.core.devices import Device
from gpurt.runtime.core.resource import Resource


class _Module(Resource):
    def __init__(self, device: Device, binary: bytes) -> None:
        self.driver = device.internal.driver
        self.handle = self.driver.load_module(binary)
        super().__init__()

    def _release(self) -> None:
        self.driver.unload_module(self.handle)


class Code:
    """It is unloaded once it is dropped, and the launches that list ``keeper`` among their reads are done."""

    def __init__(self, device: Device, binary: bytes) -> None:
        self.module = _Module(device, binary)
        self.keeper = memory.keeper(device, self.module)

    def function(self, symbol: str, packing: Packing) -> Function:
        return self.module.driver.function(self.module.handle, symbol, packing)
