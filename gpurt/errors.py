"""gpurt's exceptions. Bad arguments raise the built-in ``ValueError`` or ``TypeError`` instead."""


class GpurtError(Exception):
    """The base of every error that is not about a bad argument."""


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
    """An allocation did not fit."""


class RedzoneError(GpurtError):
    """A kernel wrote into a guard band.

    ``buffer`` describes the first damaged allocation, ``side`` is "before" or "after", and ``offset`` is
    the damaged byte nearest to the allocation, counted from its start.
    """

    def __init__(self, message: str, buffer: str = "", side: str = "", offset: int = 0) -> None:
        super().__init__(message)
        self.buffer, self.side, self.offset = buffer, side, offset
