"""Staging: passing an operand or a result through scratch, when a kernel or a library cannot take it as it lies.

Each copy has a note, which ``Plan.explain`` shows. The scratch counts in ``Plan.workspace_bytes`` by itself.
"""

import contextlib
from collections.abc import Iterator

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.layout import Ints
from gpurt.operands.specs import padded_shape
from gpurt.runtime import Queue, View, copies, views

INTEGER_TYPES = (dtypes.INT32, dtypes.INT64, dtypes.BY_NAME["uint64"])  # see gpurt/integers.cuh


def padded(stream: Queue, shape: Ints, dtype: DType, row_major: bool = True, zeroed: bool = False) -> View:
    """Scratch in which every row, or every column, starts on a chunk. If it is ``zeroed``, so is its padding."""
    stored = shape if row_major else (*shape[:-2], shape[-1], shape[-2])
    whole = views.new(stream, padded_shape(stored, dtype), dtype)
    view = (views.clear(whole, stream) if zeroed else whole).strided(stored, whole.strides)
    return view if row_major else view.mT


def copied_in(stream: Queue, source: View, scratch: View, note: str) -> View:
    """Copy an operand into the leading part of ``scratch``, converting it, and return the scratch."""
    stream.note(note)
    copies.copy(scratch.strided(source.shape, scratch.strides), source, stream)
    return scratch


@contextlib.contextmanager
def copied_out(stream: Queue, out: View, scratch: View | None, note: str) -> Iterator[View]:
    """Yield where to write a result: ``out`` itself, or scratch whose leading part is copied to it afterwards."""
    yield scratch or out
    if scratch:
        stream.note(note)
        copies.copy(out, scratch.strided(out.shape, scratch.strides), stream)


def kernel_integers(stream: Queue, given: View | Ints) -> View:
    """Integers from the host or the device, on the device and in a type that kernels read."""
    if not isinstance(given, View):
        return copies.from_numbers(given, dtypes.INT32, stream)
    return given if given.dtype in INTEGER_TYPES else copies.clone(given, dtypes.INT64, stream)
