"""gpurt: a GPU runtime for Python, with its own kernels for mixture-of-experts models.

Importing it loads no vendor library and starts no driver. Each name is imported on its first use.
"""

import importlib
from typing import TYPE_CHECKING

from gpurt import lazy
from gpurt.errors import CompileError, DeviceError, GpurtError, OutOfMemoryError, RedzoneError, UnsupportedError
from gpurt.version import __version__ as __version__

if TYPE_CHECKING:
    from gpurt.ops import plan, prefer
    from gpurt.ops.attention import attention, attention_backward
    from gpurt.ops.conv3d import conv3d
    from gpurt.ops.conv3d.backward_data import conv3d_backward_data
    from gpurt.ops.conv3d.backward_weight import conv3d_backward_weight
    from gpurt.ops.matmul import matmul, preferred_blas_library
    from gpurt.ops.moe import moe
    from gpurt.ops.plans import Plan
    from gpurt.ops.quantize import quantize
    from gpurt.ops.ragged_dot import ragged_dot
    from gpurt.ops.scaled import Scaled
    from gpurt.ops.top_k import top_k
    from gpurt.report import Report, probe
    from gpurt.runtime.arrays import Array, asarray, empty, zeros
    from gpurt.runtime.buffers import Buffer, allocator
    from gpurt.runtime.devices import Device, device, devices
    from gpurt.runtime.graphs import Graph
    from gpurt.runtime.kernels import Kernel, Module, compile
    from gpurt.runtime.redzones import redzones
    from gpurt.runtime.streams import Event, Stream

__all__ = [
    "Array",
    "Buffer",
    "CompileError",
    "Device",
    "DeviceError",
    "Event",
    "GpurtError",
    "Graph",
    "Kernel",
    "Module",
    "OutOfMemoryError",
    "Plan",
    "RedzoneError",
    "Report",
    "Scaled",
    "Stream",
    "UnsupportedError",
    "allocator",
    "asarray",
    "attention",
    "attention_backward",
    "compile",
    "conv3d",
    "conv3d_backward_data",
    "conv3d_backward_weight",
    "device",
    "devices",
    "empty",
    "matmul",
    "moe",
    "plan",
    "prefer",
    "preferred_blas_library",
    "probe",
    "quantize",
    "ragged_dot",
    "redzones",
    "top_k",
    "zeros",
]

_NAMES_BY_MODULE = {
    "ops": ["plan", "prefer"],
    "ops.attention": ["attention", "attention_backward"],
    "ops.conv3d": ["conv3d"],
    "ops.conv3d.backward_data": ["conv3d_backward_data"],
    "ops.conv3d.backward_weight": ["conv3d_backward_weight"],
    "ops.matmul": ["matmul", "preferred_blas_library"],
    "ops.moe": ["moe"],
    "ops.plans": ["Plan"],
    "ops.quantize": ["quantize"],
    "ops.ragged_dot": ["ragged_dot"],
    "ops.scaled": ["Scaled"],
    "ops.top_k": ["top_k"],
    "report": ["Report", "probe"],
    "runtime.arrays": ["Array", "asarray", "empty", "zeros"],
    "runtime.buffers": ["Buffer", "allocator"],
    "runtime.devices": ["Device", "device", "devices"],
    "runtime.graphs": ["Graph"],
    "runtime.kernels": ["Kernel", "Module", "compile"],
    "runtime.redzones": ["redzones"],
    "runtime.streams": ["Event", "Stream"],
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return globals().setdefault(name, lazy.load(module, name))
        if name in ("backends", "ops", "runtime"):
            return importlib.import_module(f"gpurt.{name}")  # unlocked: `from gpurt import ...` asks in mid-import
        raise AttributeError(f"module 'gpurt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__} - {"TYPE_CHECKING", "importlib"})
