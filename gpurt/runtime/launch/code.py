"""A binary that is loaded on a device."""

from gpurt.backends.protocol import Function, Packing
from gpurt.runtime.core import memory
from gpurt.runtime.core.devices import Device
from gpurt.runtime.core.resource import Owned


class Code:
    """It is unloaded once it is dropped, and the launches that list ``keeper`` among their reads are done."""

    def __init__(self, device: Device, binary: bytes) -> None:
        self._driver = device.internal.driver
        self.module = Owned(self._driver.load_module(binary), self._driver.unload_module)
        self.keeper = memory.keeper(device, self.module)
        self.is_written = False  # Once the host can reach its variables, launches list ``keeper`` among their writes.

    def function(self, symbol: str, packing: Packing) -> Function:
        return self._driver.function(self.module.handle, symbol, packing)
