"""The autotuner's data: random operands, poisoned results, and their comparison on the device."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gpurt import dtypes, layout
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.ops.specs import Spec
from gpurt.runtime import arrays, buffers, copies, elementwise
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

# As a share of the largest value. It admits TF32, fp8's short accumulator and one rounding of the result.
_TOLERANCE = {1: 2**-2, 2: 2**-6, 4: 2**-8, 8: 2**-8}


def _noise(dtype: DType) -> Variant:
    return Variant.of("checks/noise.cu", "noise", type=dtype.in_kernels)


def _compare(dtype: DType) -> Variant:
    return Variant.of("checks/compare.cu", "compare", type=dtype.in_kernels)


def default_variants() -> list[Variant]:
    return [elementwise.specialise(variant(dtypes.BFLOAT16), 8) for variant in (_noise, _compare)]


def _as_reals(array: Array) -> Array:
    if array._type.kind != "c":
        return array
    part = dtypes.FLOAT32 if array.itemsize == 8 else dtypes.FLOAT64
    return array._reinterpret(part)._view((*array.shape, 2), (*array.strides, part.itemsize))


def random_array(spec: Spec, stream: Stream) -> Array:
    """Values between -1 and 1, in memory that is laid out as ``spec`` says."""
    itemsize = spec.dtype.itemsize
    low, high = layout.span(spec.shape, spec.strides, itemsize)
    start = layout.round_up(-low, buffers.ALIGNMENT) + spec.misalignment
    memory = arrays.new(stream, (layout.round_up(start + high, buffers.ALIGNMENT) // itemsize,), spec.dtype)
    reals = _as_reals(memory)
    elementwise.launch(_noise(reals._type), [reals], stream, -1.0, 1.0)
    return memory._view(spec.shape, spec.strides, start)


def poison(results: Sequence[Array], stream: Stream) -> None:
    for array in results:
        nan = 0x80 if array._type.name in dtypes.FNUZ_FP8 else 0xFF
        buffers.fill(stream, array._buffer, array.ptr, array.nbytes, nan)


def agree(first: Sequence[Array], second: Sequence[Array], stream: Stream) -> bool:
    """False if either holds a NaN or an infinity."""
    for one, other in zip(map(_as_reals, first), map(_as_reals, second), strict=True):
        found = copies.from_small_host_array(np.zeros(2, np.float32), stream)
        elementwise.launch(_compare(one._type), [one, other, found[0]], stream, reduces=True)
        stream.synchronize()
        difference, largest = found.numpy().tolist()
        if not difference <= _TOLERANCE[one.itemsize] * largest < math.inf:
            return False
    return True
