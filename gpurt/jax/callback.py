"""What XLA calls as a program runs. It launches gpurt's kernel on XLA's stream, and returns without waiting."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import Any

from gpurt.layout import Ints
from gpurt.ops.ragged_dot import ragged_dot
from gpurt.ops.specs import Spec
from gpurt.runtime import dlpack, importing, streams
from gpurt.runtime.arrays import Array
from gpurt.runtime.buffers import Buffer
from gpurt.runtime.devices import Device
from gpurt.runtime.ordering import Usage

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


@dataclass(frozen=True)  # JAX reuses a compiled call if the callbacks are equal
class Launch:
    """A ``buffer_callback``. The specs say how gpurt is to read each buffer, so a transpose is only their strides."""

    first: Spec
    second: Spec
    sizes: Spec
    out: Spec
    precision: str

    @classmethod
    def of(cls, form: Form, first: Spec, second: Spec, sizes: Spec, out: Spec, precision: str) -> Launch:
        first = first.mT if form is Form.RHS_GRADIENT else first
        second = second.mT if form is Form.LHS_GRADIENT else second
        return cls(first, second, sizes, out, precision)

    def __call__(self, context: Any, out: Any, first: Any, second: Any, sizes: Any) -> None:
        device = importing._dlpack_device(*out.__dlpack_device__())
        # On the CPU, XLA has no stream, and asking for it raises.
        stream = streams.borrow(device, 0 if device._is_host else context.stream)
        ragged_dot(
            _view(device, first, self.first),
            _view(device, second, self.second),
            _view(device, sizes, self.sizes),
            out_dtype=self.out.dtype,
            precision=self.precision,
            out=_view(device, out, self.out),
            stream=stream,
        )


def _view(device: Device, buffer: Any, spec: Spec) -> Array:
    """XLA has ordered the memory on its stream, and reuses it in that order, so there is nothing to wait for or hold.

    ``importing.view`` would add a wait for the default stream, and an event to hold each buffer until the kernel ends.
    Holding one protects no memory, and its shape points into a call frame that ends with the callback.
    """
    ptr = dlpack.read(buffer.__dlpack__()).ptr
    memory = Buffer(device, ptr, math.prod(spec.shape) * spec.dtype.itemsize, _XLA, Usage())
    return Array(memory, ptr, spec.shape, spec.strides, spec.dtype)
