"""The base of every library handle: it loads the library, calls its functions and raises its errors."""

import ctypes
import functools
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from gpurt.backends.protocol import Backend, Driver
from gpurt.errors import DeviceError, GpurtError, OutOfMemoryError, UnsupportedError
from gpurt.forks import freed_in_children
from gpurt.libraries import tables

# A signature has a letter for each parameter: pointer, int, int64 or size_t.
_PARAMETERS: dict[str, Any] = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_int64, "z": ctypes.c_size_t}


class MissingLibraryError(UnsupportedError):
    """Its message continues a sentence that begins with an implementation's name."""


@dataclass(frozen=True, repr=False)
class LibraryHandle:
    """A stream's handle for one of the vendor's libraries, for calling that library yourself.

    ``handle`` is the library's handle as an integer, and ``lib`` is the loaded library, with its ``version`` and
    ``path``. gpurt's ops use the same handle, so do not destroy it, and restore any setting that you change. Keep the
    stream for as long as you use its handle.
    """

    handle: int
    lib: ctypes.CDLL
    version: str
    path: str
    _title: str

    def __repr__(self) -> str:
        return f"{self._title} {self.version} handle {self.handle:#x}"


class Handle:
    """A library's handle on one device, for one stream at a time."""

    SUFFIX: ClassVar[str]  # of the library's name, after the vendor's prefix
    SIGNATURES: ClassVar[dict[str, str]]
    TABLES: ClassVar[Mapping[str, tables.Naming]] = tables.BY_BACKEND
    NEEDS: ClassVar[str] = "a GPU"

    def __init__(self, backend: Backend, driver: Driver) -> None:
        if backend.NAME not in self.TABLES:
            raise MissingLibraryError(f"needs {self.NEEDS}, and this is {backend.NAME}")
        self.table = table = self.TABLES[backend.NAME]
        self.driver, self.title = driver, table.title + self.SUFFIX
        found = backend.library(table.prefix + self.SUFFIX)
        if found.path is None:
            raise MissingLibraryError(f"needs {self.title}, and {found.problem}: {found.install}")
        self.path, self.version = found.path, str(found.version)
        self.lib = ctypes.CDLL(self.path)
        self.lock = freed_in_children(threading.Lock())  # a call may launch several kernels that share the workspace
        self.handle = self._open()
        self.public = LibraryHandle(self.handle, self.lib, self.version, self.path, self.title)

    @classmethod
    def owns_memory(cls, backend: Backend) -> bool:
        """Whether its kernels use memory in the handle, which a graph must then not share with a stream."""
        table = cls.TABLES.get(backend.NAME)
        return isinstance(table, tables.Table) and table.handles_own_memory

    @classmethod
    def breaks_captures(cls, backend: Backend) -> bool:
        """Whether making one during a capture ends the process."""
        return False

    def _open(self) -> int:
        return self.create("Create")

    def attach(self, stream: int) -> None:
        """Make the handle serve this stream from now on."""

    @functools.cached_property
    def functions(self) -> dict[str, Any]:
        """The functions that the library has. Indexing gives objects of our own, so users' argtypes cannot clash."""
        found = {}
        for name, signature in self.SIGNATURES.items():
            symbol = f"{self.table.prefix}{self.SUFFIX}{name}"
            # Where both exist, the plain name keeps an older signature.
            if spelling := next((each for each in (f"{symbol}_v2", symbol) if hasattr(self.lib, each)), None):
                found[name] = self.lib[spelling]
                found[name].argtypes = [_PARAMETERS[letter] for letter in signature]
        return found

    def unchecked(self, name: str) -> Any:
        """The function without argtypes. It takes only ctypes objects, bytes and C ints, but in half the time."""
        return self.lib[self.functions[name].__name__]

    def attempt(self, name: str, *args: Any) -> int:
        return self.driver.call_library(self.functions[name], *args)

    def call(self, name: str, *args: Any) -> None:
        if status := self.attempt(name, *args):
            raise self.error(name, status)

    def call_directly(self, name: str, *args: Any) -> None:
        """Like ``call``, for a function that touches no device, or from within ``driver.call_library``."""
        if status := self.functions[name](*args):
            raise self.error(name, status)

    def create(self, name: str, *args: Any) -> int:
        created = ctypes.c_void_p()
        self.call(name, ctypes.byref(created), *args)
        return created.value or 0

    def error(self, name: str, status: int) -> GpurtError:
        reason = next((key for key, value in self.table.statuses.items() if value == status), f"status {status}")
        kinds = {"STATUS_ALLOC_FAILED": OutOfMemoryError, "STATUS_NOT_SUPPORTED": UnsupportedError}
        return kinds.get(reason, DeviceError)(f"{self.table.prefix}{self.SUFFIX}{name} failed with {reason}")
