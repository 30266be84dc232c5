"""gpurt's exceptions. Bad arguments raise the built-in ``ValueError`` or ``TypeError`` instead."""


class GpurtError(Exception):
    """The base class of gpurt's errors. A bad argument raises the built-in TypeError or ValueError instead."""


class UnsupportedError(GpurtError):
    """The request is valid, but this device or implementation cannot serve it."""


class CompileError(GpurtError):
    """A kernel did not compile. ``log`` holds the compiler's output."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(f"{message}\n{log}".rstrip())
        self.log = log


class DeviceError(GpurtError):
    """A device is missing, unusable, or reported a fault."""


class OutOfMemoryError(GpurtError, MemoryError):
    """An allocation did not fit in the device's memory, or in pinned memory. It is also a MemoryError."""


class RedzoneError(GpurtError):
    """A kernel wrote into a guard band that ``gpurt.redzones`` had put around an allocation.

    ``buffer`` describes the first damaged allocation, and ``side`` is "before" or "after". ``offset`` is the damaged
    byte nearest to the allocation, counted from the allocation's start.
    """

    def __init__(self, message: str, buffer: str = "", side: str = "", offset: int = 0) -> None:
        super().__init__(message)
        self.buffer, self.side, self.offset = buffer, side, offset
