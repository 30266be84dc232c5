"""Runs the three ops as calls of cuDNN, a slab at a time.

cuDNN's precompiled engines round each sum to the operands' type. Where more must be added before that one rounding,
the operands are widened to float32. TF32 holds every bfloat16 and float16 exactly, so the products stay the same.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpurt.dtypes import FLOAT32, DType
from gpurt.errors import UnsupportedError
from gpurt.families import cudnn
from gpurt.layout import Ints, ceil_div
from gpurt.ops.conv3d import packing, partials, slabs
from gpurt.ops.conv3d.backward_data import borders
from gpurt.ops.conv3d.cudnn import epilogue, windows
from gpurt.ops.conv3d.cudnn.graphs import Convolution
from gpurt.ops.conv3d.geometry import Geometry
from gpurt.ops.conv3d.gradient_problem import GradientOperands
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.slabs import Box
from gpurt.runtime import Queue, View, views


class _Tensor(NamedTuple):
    """One of a slab's tensors, for the count of its scratch."""

    box: Box
    channels: int
    lies: View | None  # It is None if the tensor is always scratch.


class Passes:
    """If it ``is_direct``, cuDNN works in the operands' type and adds the addends. Otherwise it gives float32 sums.

    ``rank`` picks among its engines. The problem is that of the forward pass, and holds no Symbols.
    """

    def __init__(self, problem: ConvProblem, is_direct: bool, rank: int, stream: Queue) -> None:
        self._problem, self._is_direct, self._rank, self._stream = problem, is_direct, rank, stream
        self._dtype: DType = problem.dtype if is_direct else FLOAT32

    def forward(self, operands: ConvOperands, out: View) -> None:
        problem, stream = self._problem, self._stream
        out, w = self._view(out), self._dense(self._view(operands.w), "w")
        residual, history = (each and self._view(each) for each in (operands.residual, operands.history))
        source = windows.Input(problem.geometry, self._view(operands.x), history)
        bias, fuses = operands.bias and cudnn.pinned(operands.bias), self._is_direct
        if fuses and bias:
            bias = self._dense(bias, "bias")
        elif fuses and residual:  # No precompiled engine adds a residual alone.
            bias = views.clear(views.new(stream, w.shape[:1], w.dtype), stream)
        keeps_out = bool(residual) and not fuses  # The residual may be out itself, and is read after cuDNN has run.

        def tensors(box: Box) -> Iterable[_Tensor]:
            inputs, _ = source.window(box)
            yield _Tensor(inputs, source.channels, source.in_place(inputs))
            yield _Tensor(box, problem.filters, None if keeps_out else slabs.part(out, box))
            if fuses and residual:
                yield _Tensor(box, problem.filters, slabs.part(residual, box))

        def run_slab(box: Box) -> None:  # Its scratch is freed before the next slab's is taken.
            inputs, axes = source.window(box)
            result, addend = slabs.part(out, box), residual and slabs.part(residual, box)
            arrays = {"x": source.read(inputs, self._dtype, stream), "w": w}
            arrays["y"] = self._scratch(result.shape) if keeps_out else self._target(result)
            if fuses and addend:
                arrays["residual"] = self._dense(addend, "residual")
            if fuses and bias:
                arrays["bias"] = bias
            self._convolve("y", axes, arrays)
            late = (None, None) if fuses else (bias, addend)
            epilogue.finish(result, arrays["y"], stream, *late, problem.settings.activation)
            while arrays:  # In this order, the next slab puts each slot of scratch to the same use.
                arrays.popitem()

        for box in self._cut(problem.pixels, tensors, sum):
            run_slab(box)

    def data(self, operands: GradientOperands, out: View) -> None:
        geometry, stream = self._problem.geometry, self._stream
        dy, out, w = self._view(operands.dy), self._view(out), self._dense(self._view(operands.factor), "w")

        def window(box: Box) -> tuple[Box, Box, Geometry]:
            """The box with the padding that copies it, the part of dy that reaches them, and the axes between."""
            padded = tuple(map(borders.widened, geometry, box[1:]))
            spans, axes = zip(*map(windows.outputs_of, geometry, padded), strict=True)
            return (box[0], *padded), (box[0], *spans), axes

        def tensors(box: Box) -> Iterable[_Tensor]:
            padded, outputs, _ = window(box)
            yield _Tensor(padded, out.shape[4], slabs.part(out, box) if padded == box else None)
            yield _Tensor(outputs, dy.shape[4], slabs.part(dy, outputs))

        def run_slab(box: Box) -> None:
            (padded, outputs, axes), result = window(box), slabs.part(out, box)
            acc = self._target(result) if padded == box else self._scratch((*slabs.extents(padded), out.shape[4]))
            self._convolve("x", axes, {"x": acc, "w": w, "y": self._dense(slabs.part(dy, outputs), "dy")})
            total = acc if padded == box else borders.folded(acc, geometry, box, padded, stream)
            epilogue.finish(result, total, stream, operands.bias and cudnn.pinned(operands.bias))

        for box in self._cut(out.shape[:4], tensors, sum):
            run_slab(box)

    def weight(self, operands: GradientOperands, out: View) -> None:
        stream, dy, out = self._stream, self._view(operands.dy), self._view(out)
        source = windows.Input(self._problem.geometry, self._view(operands.factor))

        def tensors(box: Box) -> Iterable[_Tensor]:
            inputs, _ = source.window(box)
            yield _Tensor(inputs, source.channels, source.in_place(inputs))
            yield _Tensor(box, dy.shape[4], slabs.part(dy, box))

        def run_slab(box: Box, into: View) -> None:
            inputs, axes = source.window(box)
            x = source.read(inputs, self._dtype, stream)
            self._convolve("w", axes, {"x": x, "w": into, "y": self._dense(slabs.part(dy, box), "dy")})

        # A second slab is costly here, so x and dy may each have a slab's scratch.
        first, *others = self._cut(dy.shape[:4], tensors, max)
        if others and self._dtype is not FLOAT32:
            raise UnsupportedError("cudnn would round each slab's sum")
        total = self._target(out)
        partial = self._scratch(out.shape) if others else total
        run_slab(first, total)
        for box in others:
            run_slab(box, partial)
            partials.reduce(total, partial[None], total, stream)
        epilogue.finish(out, total, stream)

    def _cut(
        self, shape: Ints, tensors: Callable[[Box], Iterable[_Tensor]], combine: Callable[[Iterable[int]], int]
    ) -> list[Box]:
        groups, dtype = self._problem.settings.groups, self._dtype

        def scratch_bytes(box: Box) -> int:
            copied, largest = [], 0
            for part, channels, lies in tensors(box):
                padded, pixels = groups * packing.padded(channels // groups, dtype), slabs.pixels(part)
                ours = 0 if lies and cudnn.is_dense(lies, dtype) else channels
                theirs = padded if padded > channels else 0  # cuDNN pads odd channels in its workspace.
                copied.append(pixels * (ours + theirs) * dtype.itemsize)
                largest = max(largest, pixels * padded)
            # A tensor at cuDNN's limit fills a slab, even if nothing is copied.
            return max(combine(copied), ceil_div(largest * slabs.SLAB_BYTES, cudnn.MOST_ELEMENTS))

        boxes = slabs.cut(slabs.whole(shape), scratch_bytes)
        slabs.note_count(len(boxes), self._stream)
        return boxes

    def _convolve(self, result: str, axes: Geometry, arrays: dict[str, View]) -> None:
        problem, (samples, *_, channels) = self._problem, arrays["x"].shape
        # Tensor cores take thin groups several at a time, with zeros between them, through which a NaN would spread.
        tensor_cores = (problem.dtype is not FLOAT32 or problem.tf32) and not problem.has_thin_groups
        addends = tuple([name for name in ("residual", "bias") if name in arrays])
        sizes = samples, axes, channels, problem.filters, problem.settings.groups
        convolution = Convolution(result, *sizes, self._dtype, tensor_cores, addends)
        cudnn.run(self._stream, convolution, self._rank, arrays, result)

    def _view(self, array: View) -> View:
        return self._problem.view(cudnn.pinned(array))

    def _dense(self, array: View, name: str) -> View:
        return windows.dense(array, self._dtype, name, self._stream)

    def _scratch(self, shape: Ints) -> View:
        return views.new(self._stream, shape, self._dtype)

    def _target(self, result: View) -> View:
        return result if cudnn.is_dense(result, self._dtype) else self._scratch(result.shape)
