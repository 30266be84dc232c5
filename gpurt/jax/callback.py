"""What XLA calls as a program runs. It launches gpurt's kernel on XLA's stream, and returns without waiting."""

import enum
import math
from dataclasses import dataclass
from typing import Any

from gpurt.layout import Ints
from gpurt.operands import Spec
from gpurt.ops.ragged_dot import ragged_dot
from gpurt.runtime import Array, Device, View, importing
from gpurt.runtime.arrays import dlpack
from gpurt.runtime.core.memory import Memory
from gpurt.runtime.core.ordering import Usage

_XLA = object()  # stands for the owner of XLA's memory


class Form(enum.Enum):
    """The product and its two gradients. The gradients of each are the other two."""

    FORWARD = enum.auto()  # [m, k] x [g, k, n] -> [m, n]
    LHS_GRADIENT = enum.auto()  # [m, n] x [g, k, n] -> [m, k]
    RHS_GRADIENT = enum.auto()  # [m, k] x [m, n] -> [g, k, n]

    def result_shape(self, first: Ints, second: Ints, sizes: Ints) -> Ints:
        if self is Form.RHS_GRADIENT:
            return sizes[0], first[1], second[1]
        return first[0], second[2 if self is Form.FORWARD else 1]


@dataclass(frozen=True)  # JAX reuses a compiled call if the callbacks are equal.
class Launch:
    """A ``buffer_callback``. The specs say how gpurt is to read each buffer, so a transpose is only their strides."""

    specs: tuple[Spec, ...]  # of the result, both operands and the sizes
    precision: str

    def __call__(self, context: Any, *buffers: Any) -> None:
        device = importing.dlpack_device(*buffers[0].__dlpack_device__())
        stream = 0 if device.internal.is_host else context.stream  # On the CPU, asking XLA for its stream raises.
        out, lhs, rhs, sizes = (_view(device, *each) for each in zip(buffers, self.specs, strict=True))
        ragged_dot(lhs, rhs, sizes, out_dtype=self.specs[0].dtype, precision=self.precision, out=out, stream=stream)


def _view(device: Device, buffer: Any, spec: Spec) -> Array:
    """XLA has ordered the memory on its stream, and reuses it in that order, so there is nothing to wait for or hold.

    ``importing.view`` would add a wait for the default stream, and an event to hold each buffer until the kernel ends.
    Holding one protects no memory, and its shape points into a call frame that ends with the callback.
    """
    address = dlpack.read(buffer.__dlpack__()).ptr
    memory = Memory(device, address, math.prod(spec.shape) * spec.dtype.itemsize, _XLA, Usage())
    return Array(View(memory, address, spec.shape, spec.strides, spec.dtype))
