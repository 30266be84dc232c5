"""Finishes what cuDNN has summed, through kernels_src/conv3d/epilogue.cu."""

from typing import NamedTuple

from gpurt.dtypes import BFLOAT16, FLOAT32, DType
from gpurt.jit.build import Variant
from gpurt.operands import Spec, activations
from gpurt.operands.activations import Activation
from gpurt.ops.conv3d import layouts
from gpurt.runtime import Queue, View, copies, elementwise
from gpurt.runtime.arrays.elementwise import Shape, Strided


class _Arguments(NamedTuple):
    shape: Shape
    out: Strided
    acc: Strided
    bias: Strided
    residual: Strided


def _variant(acc: DType, out: DType, bias: DType, residual: DType, activation: Activation) -> Variant:
    kernel = Variant("conv3d/epilogue.cu", "epilogue", _Arguments).also(in_=acc, out=out, bias=bias, residual=residual)
    return kernel.also(**activations.defines(activation))


DEFAULT_VARIANT = elementwise.specialise(_variant(FLOAT32, BFLOAT16, BFLOAT16, BFLOAT16, "silu"), 4)


def finish(
    out: View,
    acc: View,
    stream: Queue,
    bias: View | None = None,
    residual: View | None = None,
    activation: Activation = None,
) -> None:
    """``out = activation(acc + bias + residual)``. ``acc`` is ``out`` itself, or scratch that may be overwritten."""
    if bias or residual or activation:
        stream.note("the epilogue is a pass of its own")
        # The copy kernel transposes much faster than this one would.
        target = out if layouts.has_rows(Spec.of(out), needs_matrix=False) else acc
        variant = _variant(acc.dtype, target.dtype, (bias or out).dtype, out.dtype, activation)
        elementwise.launch(stream, variant, [target, acc, bias, residual])
        acc = target
    if acc is not out:
        stream.note(layouts.RESULT_NOTE)
        copies.copy(out, acc, stream)
