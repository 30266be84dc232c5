"""Adds up split-K partials in a fixed order, through kernels_src/conv3d/reduce_partials.cu."""

from typing import NamedTuple

from gpurt import dtypes, symbols
from gpurt.jit.build import Variant
from gpurt.runtime import Queue, View, elementwise
from gpurt.runtime.arrays.elementwise import Shape, Strided


class _Arguments(NamedTuple):
    shape: Shape
    out: Strided
    first: Strided
    second: Strided
    addend: Strided
    partials: int


_REDUCE = Variant("conv3d/reduce_partials.cu", "reduce_partials", _Arguments)
DEFAULT_VARIANT = elementwise.specialise(_REDUCE.also(out=dtypes.BFLOAT16, addend=dtypes.BFLOAT16), 4)


def reduce(out: View, partials: View, addend: View | None, stream: Queue) -> None:
    """``out = partials.sum(0) + addend``, in float32. ``out`` may be the addend, or one of the partials."""
    variant, count = _REDUCE.also(out=out.dtype, addend=(addend or out).dtype), partials.shape[0]
    # Passing the second partial as an array of its own keeps the kernel's accesses aligned in all of them.
    elementwise.launch(stream, variant, [out, partials[0], partials[symbols.minimum(count - 1, 1)], addend], count)
