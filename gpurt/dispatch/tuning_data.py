"""The autotuner's data: random operands, poisoned results, and their comparison on the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpurt import dtypes, layout
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.operands.specs import Spec
from gpurt.runtime import Queue, View, copies, elementwise, views
from gpurt.runtime.arrays.elementwise import Shape, Strided
from gpurt.runtime.core.memory import ALIGNMENT
from gpurt.runtime.core.stream_state import StreamState
from gpurt.runtime.kernels import timing

# As a share of the largest value. It admits TF32, fp8's short accumulator and one rounding of the result.
_TOLERANCE = {1: 2**-2, 2: 2**-6, 4: 2**-8, 8: 2**-8}
_RANGES = {**dict.fromkeys(dtypes.MXFP4, (0.0, 255.0)), dtypes.E8M0: (1 / 32, 1 / 8)}  # MXFP4's bytes, and its scales


class NoiseArguments(NamedTuple):
    shape: Shape
    out: Strided
    low: float
    high: float


class CompareArguments(NamedTuple):
    shape: Shape
    first: Strided
    second: Strided
    found: Strided


def _noise(dtype: DType) -> Variant:
    return Variant("checks/noise.cu", "noise", NoiseArguments).also(type=dtype)


def _compare(dtype: DType) -> Variant:
    return Variant("checks/compare.cu", "compare", CompareArguments).also(type=dtype)


def default_variants() -> list[Variant]:
    checks = (elementwise.specialise(variant(dtypes.BFLOAT16), 8) for variant in (_noise, _compare))
    return [*checks, timing.EVICT, timing.STALL]


def _as_reals(array: View) -> View:
    if array.dtype.kind != "c":
        return array
    part = dtypes.FLOAT32 if array.itemsize == 8 else dtypes.FLOAT64
    return array.reinterpret(part).strided((*array.shape, 2), (*array.strides, part.itemsize))


def random_array(spec: Spec, stream: Queue) -> View:
    """Values between -1 and 1, in memory that is laid out as ``spec`` says."""
    itemsize = spec.dtype.itemsize
    low, high = layout.span(spec.shape, spec.strides, itemsize)
    start = layout.round_up(-low, ALIGNMENT) + spec.misalignment
    memory = views.new(stream, (layout.round_up(start + high, ALIGNMENT) // itemsize,), spec.dtype)
    reals = memory.reinterpret(dtypes.UINT8) if spec.dtype in dtypes.MXFP4 else _as_reals(memory)
    elementwise.launch(stream, _noise(reals.dtype), [reals], *_RANGES.get(spec.dtype, (-1.0, 1.0)))
    return memory.strided(spec.shape, spec.strides, start)


def poison(results: Sequence[View], stream: Queue) -> None:
    for array in results:
        nan = 0x80 if array.dtype.name in dtypes.FNUZ_FP8 else 0xFF
        views.clear(array, stream, nan)


def agree(first: Sequence[View], second: Sequence[View], stream: StreamState) -> bool:
    """False if either holds a NaN or an infinity."""
    for one, other in zip(map(_as_reals, first), map(_as_reals, second), strict=True):
        found = views.clear(views.new(stream, (2,), dtypes.FLOAT32), stream)
        elementwise.launch(stream, _compare(one.dtype), [one, other, found[0]], reduces=True)
        difference, largest = copies.to_numpy(found, stream).tolist()
        if not difference <= _TOLERANCE[one.itemsize] * largest < math.inf:
            return False
    return True
