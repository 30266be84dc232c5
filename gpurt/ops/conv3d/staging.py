"""Brings a convolution into the form that the matrix kernels take, a slab at a time so that scratch stays bounded."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from gpurt import layout
from gpurt.layout import Ints, ceil_div, round_up
from gpurt.ops import matrices
from gpurt.ops.conv3d.geometry import Geometry
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.operands import MAX_EXTENT
from gpurt.ops.specs import Spec
from gpurt.runtime import arrays, buffers, copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

SLAB_BYTES = 512 << 20  # of scratch
SLAB_PIXELS = MAX_EXTENT  # kernels count a launch's pixels in 32 bits
_LONGEST_STRIDE = CHUNK_BYTES << 32  # and x's strides too, in chunks


class Slab(NamedTuple):
    """Some of the output's pixels, and the input's that they need."""

    outputs: tuple[slice, ...]
    inputs: tuple[slice, ...]
    geometry: Geometry


class Staged(NamedTuple):
    """One slab's operands. Each group's channels fill whole chunks, padded with zeros in both x and w."""

    x: Array  # [n, d, h, w, channel], with contiguous channels
    w: Array  # [filter, tap and channel], with chunked rows
    bias: Array | None
    residual: Array | None  # [pixel, filter], with contiguous rows
    out: Array  # the same
    geometry: Geometry


Launch: TypeAlias = Callable[[Staged, Stream], None]


def _extents(key: tuple[slice, ...]) -> Ints:
    return tuple([part.stop - part.start for part in key])


def _is_matrix(spec: Spec, evenly: bool) -> bool:
    """Whether each pixel's channels are contiguous, and if they must be, the pixels ``evenly`` spaced."""
    contiguous = spec.shape[4] == 1 or spec.strides[4] == spec.dtype.itemsize
    return contiguous and (not evenly or len(layout.merge_axes(spec.shape[:4], spec.strides[:4])) <= 1)


def _as_matrix(array: Array) -> Array:
    pixels, stride = next(iter(layout.merge_axes(array.shape[:4], array.strides[:4])), (1, 0))
    return array._view((pixels, array.shape[4]), (stride, array.itemsize))


class Staging:
    def __init__(self, problem: ConvProblem, out: Spec, evenly: bool) -> None:
        x, w, size = problem.spec(problem.x), problem.spec(problem.w), problem.dtype.itemsize
        self._problem, self._group_channels = problem, round_up(max(problem.group_channels, 1), CHUNK_BYTES // size)
        pads = self._group_channels != problem.group_channels
        strides = [stride for extent, stride in zip(x.shape, x.strides, strict=True) if extent > 1]
        self._packs_x = pads or not matrices.is_chunked(x, 4) or not all(0 < each < _LONGEST_STRIDE for each in strides)
        self._as_matrix = _as_matrix if evenly else lambda array: array
        self._packs_w = (
            pads
            or w.misalignment > 0
            or not layout.same_layout(w.shape, w.strides, Spec.dense(w.shape, w.dtype).strides)
        )
        self._stages_out = not _is_matrix(problem.spec(out), evenly)
        self._stages_residual = bool(problem.residual and not _is_matrix(problem.spec(problem.residual), evenly))
        self._slabs = list(self._cut(tuple(slice(0, extent) for extent in problem.pixels)))

        filters = problem.filters * math.prod(w.shape[1:4]) * self._group_channels * size
        self.workspace_bytes = max(map(self._scratch_bytes, self._slabs)) + filters * self._packs_w
        copied = {
            "x": self._packs_x,
            "w": self._packs_w,
            "residual": self._stages_residual,
            "the result": self._stages_out,
        }
        names, slabs = [name for name, is_copied in copied.items() if is_copied], len(self._slabs)
        self.notes = [f"copied to put channels last or pad them: {', '.join(names)}"] * bool(names)
        self.notes += [f"in {slabs} slabs"] * (slabs > 1)

    def run(self, launch: Launch, operands: ConvOperands, out: Array, stream: Stream) -> None:
        problem = self._problem
        x, w, out = map(problem.view, (operands.x, operands.w, out))
        w = self._packed(w, 1, stream) if self._packs_w else w
        depth = math.prod(w.shape[1:])
        filters = w._view((len(w), depth), (depth * w.itemsize, w.itemsize))
        residual = None if operands.residual is None else problem.view(operands.residual)

        def run_slab(slab: Slab) -> None:  # its scratch is freed before the next one's is taken
            source, target, addend = x[slab.inputs], out[slab.outputs], None
            if self._packs_x:
                source = self._packed(source, problem.settings.groups, stream)
            if residual is not None:
                addend = residual[slab.outputs]
                addend = self._as_matrix(
                    copies.clone(addend, addend._type, stream) if self._stages_residual else addend
                )
            landing = arrays.new(stream, target.shape, target._type, purpose="scratch") if self._stages_out else target
            launch(Staged(source, filters, operands.bias, addend, self._as_matrix(landing), slab.geometry), stream)
            if landing is not target:
                copies.copy(target, landing, stream)

        for slab in self._slabs:
            run_slab(slab)

    def _packed(self, array: Array, groups: int, stream: Stream) -> Array:
        *outer, _ = array.shape
        given, step = self._problem.group_channels, array.strides[4]
        packed = arrays.new(stream, (*outer, groups, self._group_channels), array._type, purpose="scratch")
        if given != self._group_channels:
            buffers.fill(stream, packed._buffer, packed._ptr, packed.nbytes)
        by_group = array._view((*outer, groups, given), (*array.strides[:4], given * step, step))
        copies.copy(packed[..., :given], by_group, stream)
        return packed.reshape(*outer, groups * self._group_channels)

    def _slab(self, outputs: tuple[slice, ...]) -> Slab:
        inputs, axes = zip(
            *(axis.part(part) for axis, part in zip(self._problem.geometry, outputs[1:], strict=True)), strict=True
        )
        return Slab(outputs, (outputs[0], *inputs), axes)

    def _scratch_bytes(self, slab: Slab) -> int:
        problem = self._problem
        inputs = math.prod(_extents(slab.inputs)) * problem.settings.groups * self._group_channels * self._packs_x
        outputs = math.prod(_extents(slab.outputs)) * problem.filters * (self._stages_out + self._stages_residual)
        return (inputs + outputs) * problem.dtype.itemsize

    def _cut(self, outputs: tuple[slice, ...]) -> Iterator[Slab]:
        """Along the outermost axis that is left, so that a slab's pixels stay evenly spaced."""
        slab, extents = self._slab(outputs), _extents(outputs)
        pieces = max(ceil_div(self._scratch_bytes(slab), SLAB_BYTES), ceil_div(math.prod(extents), SLAB_PIXELS))
        if pieces <= 1 or math.prod(extents) <= 1:
            yield slab
            return
        axis = next(axis for axis, extent in enumerate(extents) if extent > 1)
        step, whole = ceil_div(extents[axis], pieces), outputs[axis]
        for start in range(whole.start, whole.stop, step):
            yield from self._cut((*outputs[:axis], slice(start, min(start + step, whole.stop)), *outputs[axis + 1 :]))


@functools.lru_cache(maxsize=1024)
def stage(problem: ConvProblem, out: Spec | None = None, evenly: bool = True) -> Staging:
    """By default, for a result that gpurt allocates."""
    output = problem.output
    return Staging(problem, out or Spec.dense(output.shape, output.dtype, output.order), evenly)
