"""What gpurt needs to know of PyTorch's tensors, without importing it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from gpurt import backends, dtypes
from gpurt.dtypes import DType
from gpurt.runtime.core import devices
from gpurt.runtime.core.devices import Device

PLAIN_TYPES: set[type] = set()  # Tensor and Parameter, once a tensor has been seen

_devices: dict[Any, Device] = {}


def device_of(tensor: Any) -> Device:
    if (found := _devices.get(theirs := tensor.device)) is None:
        if theirs.type not in ("cpu", "cuda"):
            raise TypeError(f"this tensor is on PyTorch's {theirs.type} device, for which gpurt has no back end")
        torch = sys.modules["torch"]
        PLAIN_TYPES.update((torch.Tensor, torch.nn.Parameter))
        name = "cpu" if theirs.type == "cpu" else "hip" if torch.version.hip else "cuda"
        found = _devices[theirs] = devices.at(backends.BY_NAME[name], theirs.index or 0)
    return found


def maker(device: Device) -> Callable[..., Any]:
    """A function that gives an uninitialised tensor of a shape, strides in elements, and ``dtype=``."""
    return functools.partial(sys.modules["torch"].empty_strided, device=_theirs(device))


def bytes_maker(device: Device) -> Callable[[int], Any]:
    torch = sys.modules["torch"]
    return functools.partial(torch.empty, dtype=torch.uint8, device=_theirs(device))


def _theirs(device: Device) -> Any:
    return sys.modules["torch"].device(*(["cpu"] if device.internal.is_host else ["cuda", device.index]))


def dtype_of(tensor: Any) -> DType:
    return dtypes.resolve(tensor.dtype)


def tracks_gradient(x: Any) -> bool:
    return getattr(x, "requires_grad", False) and bool(sys.modules["torch"].is_grad_enabled())
