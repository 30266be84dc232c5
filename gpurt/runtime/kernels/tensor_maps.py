"""Tensor maps for users' kernels, which tell the tensor memory accelerator (TMA) how to move boxes of an array."""

import math
from collections.abc import Sequence
from typing import Any

from gpurt import layout
from gpurt.backends import protocol
from gpurt.errors import UnsupportedError
from gpurt.layout import Ints
from gpurt.runtime.arrays.array import Array, asarray
from gpurt.runtime.arrays.views import View
from gpurt.runtime.launch.launching import Tma

_MOST_AXES, _LONGEST_BOX, _ALIGNMENT = 5, 256, 16
_LONGEST_AXIS, _STRIDE_LIMIT = 2**32, 2**40
_SWIZZLES = (32, 64, 128)


class TensorMap:
    """An argument for a ``CUtensorMap`` parameter. It keeps its ``array`` alive, and ``bytes()`` gives its encoding."""

    def __init__(self, array: Array, encoded: bytes) -> None:
        self.array, self._encoded = array, encoded

    def __bytes__(self) -> bytes:
        return self._encoded


def tensor_map(array: Any, box: int | Sequence[int], *, swizzle: int | None = None) -> TensorMap:
    """Return an argument for a ``CUtensorMap`` parameter, with which TMA moves boxes of ``array``.

    ``array`` has one to five axes, of which the last is contiguous. Its address and other strides are multiples of 16
    bytes. ``box`` has an extent of up to 256 for each axis, in the array's order, and its rows are multiples of 16
    bytes. The kernel's coordinates run the other way, from the last axis. ``swizzle`` is 32, 64 or 128 bytes, and no
    less than a row of the box. What lies outside the array reads as zero.

    It raises ValueError for an array or a box that TMA cannot take, and UnsupportedError on a device without TMA.
    """
    view = (array := asarray(array)).internal
    if not view.device.internal.driver.has_tensor_maps:
        raise UnsupportedError(f"the array is on {view.device}, which has no TMA; NVIDIA's GPUs have it from sm_90 on")
    described = describe(view, layout.as_ints(box, "box"), swizzle)
    return TensorMap(array, Tma(described, view).encode(view.device.internal.default_stream))


def describe(view: View, box: Ints, swizzle: int | None) -> protocol.TensorMap:
    _check_array(view)
    _check_box(view, box, swizzle)
    # An axis of one element may have any stride, so it gets that of a dense array, rounded up.
    strides, span = [], view.shape[-1] * view.itemsize
    for extent, stride in zip(view.shape[-2::-1], view.strides[-2::-1], strict=True):
        strides.append(stride if extent > 1 else layout.round_up(span, _ALIGNMENT))
        span = strides[-1] * extent
    return protocol.TensorMap(
        view.itemsize, view.shape[::-1], tuple(strides), box[::-1], swizzle=swizzle or 0, element=view.dtype.name
    )


def _check_array(view: View) -> None:
    view.memory.check_open()
    if not 1 <= view.ndim <= _MOST_AXES or not all(0 < extent <= _LONGEST_AXIS for extent in view.shape):
        raise ValueError(f"TMA takes 1 to {_MOST_AXES} axes of 1 to 2^32 elements, and the shape is {view.shape}")
    if view.itemsize > 8:
        raise ValueError(f"TMA takes elements of up to 8 bytes, and not {view.dtype}; view it as a narrower type")
    if view.shape[-1] > 1 and view.strides[-1] != view.itemsize:
        raise ValueError(f"TMA needs a contiguous last axis, and the strides are {view.strides} bytes")
    outer = (stride for extent, stride in zip(view.shape[:-1], view.strides, strict=False) if extent > 1)
    if any(stride % _ALIGNMENT or not 0 < stride < _STRIDE_LIMIT for stride in outer):
        raise ValueError(f"TMA needs strides that are positive multiples of 16 bytes, not {view.strides}")
    if view.address % _ALIGNMENT:
        raise ValueError(f"TMA needs an address that is a multiple of 16, and the array starts at {view.address:#x}")


def _check_box(view: View, box: Ints, swizzle: int | None) -> None:
    if len(box) != view.ndim or not all(0 < extent <= _LONGEST_BOX for extent in box):
        raise ValueError(f"box is {box}; it needs an extent of 1 to {_LONGEST_BOX} for each axis of {view.shape}")
    if (row_bytes := box[-1] * view.itemsize) % _ALIGNMENT:
        raise ValueError(f"box {box} has rows of {row_bytes} bytes, and TMA needs a multiple of 16")
    if swizzle is not None and layout.as_int(swizzle, "swizzle") not in _SWIZZLES:
        raise ValueError(f"swizzle is {swizzle}; use None, 32, 64 or 128")
    if swizzle and row_bytes > swizzle:
        raise ValueError(f"box {box} has rows of {row_bytes} bytes, more than the {swizzle} that are swizzled")
    if (nbytes := math.prod(box) * view.itemsize) > view.device.info.shared_bytes:
        raise ValueError(f"box {box} takes {nbytes} bytes, and a block has {view.device.info.shared_bytes} shared")
