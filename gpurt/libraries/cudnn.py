"""cuDNN's handle, and the descriptors of its backend API."""

import ctypes
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from gpurt.errors import DeviceError, GpurtError, OutOfMemoryError, UnsupportedError
from gpurt.libraries.cudnn_constants import ATTRIBUTES, DESCRIPTORS, NAMING, TYPES, VALUES
from gpurt.libraries.handle import Handle
from gpurt.libraries.tables import Naming

_OUT_OF_MEMORY = 4003, 4004  # on the host, and on the device
_ELEMENTS: dict[str, Any] = {"BOOLEAN": ctypes.c_bool, "INT64": ctypes.c_int64}
_ELEMENTS |= {"FLOAT": ctypes.c_float, "DOUBLE": ctypes.c_double}
_ELEMENTS |= dict.fromkeys(("HANDLE", "VOID_PTR", "BACKEND_DESCRIPTOR"), ctypes.c_void_p)  # the rest are enumerations


class Cudnn(Handle):
    """A cuDNN handle, set to its stream."""

    SUFFIX = ""
    TABLES: ClassVar[Mapping[str, Naming]] = {"cuda": NAMING}
    NEEDS = "an NVIDIA GPU"
    SIGNATURES: ClassVar[dict[str, str]] = {
        "Create": "p",
        "SetStream": "pp",
        "GetLastErrorString": "pz",
        "BackendCreateDescriptor": "ip",
        "BackendDestroyDescriptor": "p",
        "BackendFinalize": "p",
        "BackendSetAttribute": "piilp",
        "BackendGetAttribute": "piilpp",
        "BackendExecute": "ppp",
    }

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, self.version.split(".")))

    def attach(self, stream: int) -> None:
        self.call("SetStream", self.handle, stream)

    def error(self, name: str, status: int) -> GpurtError:
        """A status is its family's number, plus a detail. A graph that cannot be built can fail in any family."""
        text = ctypes.create_string_buffer(1024)
        self.functions["GetLastErrorString"](text, len(text))
        family = super().error(name, status // 1000 * 1000)
        declines = isinstance(family, UnsupportedError) or name in ("BackendFinalize", "BackendGetAttribute")
        kind = OutOfMemoryError if status in _OUT_OF_MEMORY else UnsupportedError if declines else DeviceError
        return kind(f"{family} ({status}): {' '.join(text.value.decode(errors='replace').split())}")


class Descriptor:
    """It is finalized if it is given attributes. Their names are cuDNN's in lower case, and None is not set."""

    address = 0

    def __init__(self, library: Cudnn, kind: str, **attributes: Any) -> None:
        self._library, self._kind = library, kind
        self._linked = attributes  # keeps alive the descriptors that this one points at
        created = ctypes.c_void_p()
        library.call("BackendCreateDescriptor", DESCRIPTORS[kind], ctypes.byref(created))
        self.address = created.value or 0
        for name, value in attributes.items():
            if value is not None:
                code, element, array = self._array(name, value if isinstance(value, list | tuple) else [value])
                library.call("BackendSetAttribute", self.address, code, element, len(array), array)
        if attributes:
            library.call("BackendFinalize", self.address)

    def read(self, name: str, into: list[Any]) -> list[Any]:
        """As many of an attribute's values as there are places ``into``. Descriptors there are filled in."""
        (code, element, array), count = self._array(name, into), ctypes.c_int64()
        self._library.call("BackendGetAttribute", self.address, code, element, len(array), ctypes.byref(count), array)
        return (into if isinstance(into[0], Descriptor) else list(array))[: count.value]

    def count(self, name: str) -> int:
        """How many values an attribute has, at most."""
        (code, element, _), count = self._array(name, []), ctypes.c_int64()
        self._library.call("BackendGetAttribute", self.address, code, element, 0, ctypes.byref(count), None)
        return count.value

    def _array(self, name: str, values: Any) -> tuple[int, int, Any]:
        code, element = ATTRIBUTES[self._kind][name.upper()]
        values = [VALUES[each] if isinstance(each, str) else getattr(each, "address", each) for each in values]
        return code, TYPES[element], (_ELEMENTS.get(element, ctypes.c_int) * len(values))(*values)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:  # At exit, sys may be None.
        if self.address and not is_finalizing():
            self._library.functions["BackendDestroyDescriptor"](self.address)
