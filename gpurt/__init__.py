"""gpurt: a GPU runtime for Python, with its own kernels for mixture-of-experts models.

Importing it loads no vendor library and starts no driver.
"""

from gpurt.errors import CompileError, DeviceError, GpurtError, OutOfMemoryError, RedzoneError, UnsupportedError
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
from gpurt.version import __version__ as __version__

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
