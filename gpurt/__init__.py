"""gpurt is a vendor-neutral GPU runtime for Python, with its own kernels for video and mixture-of-experts models.

An op runs on the device that holds its operands, which may have any strides. Every op takes three keywords:

- ``out`` receives the result, and has its shape, type and device. It may overlap an input only where the op says so.
- ``stream`` is the stream to run on. The default is the current stream: that of the enclosing ``with stream:`` block,
  else the current one of the operands' framework, else the device's default stream.
- ``impl`` names the implementation to run, such as "portable". By default gpurt chooses one.

A bad argument raises TypeError or ValueError before anything is launched. gpurt's own errors derive from GpurtError.

Importing gpurt loads no vendor library and starts no driver. Each name is imported on its first use.
``gpurt.__version__`` is the version, as a string.
"""

import importlib
from typing import TYPE_CHECKING

from gpurt import catalog, lazy
from gpurt.errors import (
    CompileError as CompileError,
    DeviceError as DeviceError,
    GpurtError as GpurtError,
    OutOfMemoryError as OutOfMemoryError,
    RedzoneError as RedzoneError,
    UnsupportedError as UnsupportedError,
)
from gpurt.version import __version__ as __version__

if TYPE_CHECKING:
    from gpurt.backends.protocol import DeviceInfo as DeviceInfo
    from gpurt.dispatch.plans import Plan as Plan
    from gpurt.dispatch.registry import plan as plan, prefer as prefer
    from gpurt.dispatch.report import Report as Report, probe as probe
    from gpurt.operands.scaled import Scaled as Scaled
    from gpurt.ops.attention import attention as attention, attention_backward as attention_backward
    from gpurt.ops.conv3d import (
        conv3d as conv3d,
        conv3d_backward_data as conv3d_backward_data,
        conv3d_backward_weight as conv3d_backward_weight,
    )
    from gpurt.ops.group_norm import group_norm as group_norm
    from gpurt.ops.matmul import matmul as matmul, preferred_blas_library as preferred_blas_library
    from gpurt.ops.moe import moe as moe
    from gpurt.ops.quantize import quantize as quantize
    from gpurt.ops.ragged_dot import ragged_dot as ragged_dot
    from gpurt.ops.rms_norm import rms_norm as rms_norm
    from gpurt.ops.top_k import top_k as top_k
    from gpurt.runtime.arrays.allocator import allocator as allocator
    from gpurt.runtime.arrays.array import Array as Array, asarray as asarray, empty as empty, zeros as zeros
    from gpurt.runtime.arrays.redzones import redzones as redzones
    from gpurt.runtime.core.annotations import annotate as annotate
    from gpurt.runtime.core.devices import Device as Device, device as device, devices as devices
    from gpurt.runtime.core.events import Event as Event
    from gpurt.runtime.core.graphs import Graph as Graph
    from gpurt.runtime.core.memory import Buffer as Buffer
    from gpurt.runtime.core.streams import Stream as Stream
    from gpurt.runtime.kernels.kernels import Kernel as Kernel
    from gpurt.runtime.kernels.modules import Module as Module, compile as compile, load as load
    from gpurt.runtime.kernels.tensor_maps import tensor_map as tensor_map
    from gpurt.runtime.kernels.timing import Timing as Timing, benchmark as benchmark

_NAMES_BY_MODULE = {
    "backends.protocol": ["DeviceInfo"],
    "dispatch.plans": ["Plan"],
    "dispatch.registry": ["plan", "prefer"],
    "dispatch.report": ["Report", "probe"],
    "operands.scaled": ["Scaled"],
    "ops.matmul": ["preferred_blas_library"],
    "runtime.arrays.allocator": ["allocator"],
    "runtime.arrays.array": ["Array", "asarray", "empty", "zeros"],
    "runtime.arrays.redzones": ["redzones"],
    "runtime.core.annotations": ["annotate"],
    "runtime.core.devices": ["Device", "device", "devices"],
    "runtime.core.events": ["Event"],
    "runtime.core.graphs": ["Graph"],
    "runtime.core.memory": ["Buffer"],
    "runtime.core.streams": ["Stream"],
    "runtime.kernels.kernels": ["Kernel"],
    "runtime.kernels.modules": ["Module", "compile", "load"],
    "runtime.kernels.tensor_maps": ["tensor_map"],
    "runtime.kernels.timing": ["Timing", "benchmark"],
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names} | catalog.OPS

if not TYPE_CHECKING:  # Otherwise a type checker would accept any name.
    __all__ = sorted([*_HOMES, *(name for name in tuple(globals()) if name.endswith("Error"))])

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return globals().setdefault(name, lazy.load(_HOMES[name], name))
        if name in (
            "backends",
            "ops",
            "runtime",
        ):  # It takes no lock, since `from gpurt import ...` asks in mid-import.
            return importlib.import_module(f"gpurt.{name}")
        raise AttributeError(f"module 'gpurt' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__} - {"TYPE_CHECKING", "importlib"})
