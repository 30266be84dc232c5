"""Brings a convolution's operands into the form that the matrix kernels take, a slab at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from gpurt import layout
from gpurt.dtypes import DType
from gpurt.layout import round_up
from gpurt.ops import matrices
from gpurt.ops.conv3d import packing, slabs
from gpurt.ops.conv3d.geometry import Geometry
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.slabs import Box, Slab
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.specs import Spec
from gpurt.runtime import arrays, copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

_LONGEST_STRIDE = CHUNK_BYTES << 32  # kernels count an input's strides in 32 bits, in chunks


class Staged(NamedTuple):
    """One slab's operands. Each group's channels fill whole chunks, padded with zeros in both x and w."""

    x: Array  # [n, d, h, w, channel], with contiguous channels
    w: Array  # [filter, z, y, x, channel], dense
    bias: Array | None
    residual: Array | None  # [n, d, h, w, filter], with contiguous filters
    out: Array  # the same
    geometry: Geometry


Launch: TypeAlias = Callable[[Staged, Stream], None]


def padded(channels: int, dtype: DType) -> int:
    return round_up(max(channels, 1), CHUNK_BYTES // dtype.itemsize)


def is_packed(spec: Spec, groups: int) -> bool:
    """Whether kernels can read it in chunks as it is."""
    strides = (stride for extent, stride in zip(spec.shape, spec.strides, strict=True) if extent > 1)
    whole = spec.shape[4] == groups * padded(spec.shape[4] // groups, spec.dtype)
    return whole and matrices.is_chunked(spec, 4) and all(0 < stride < _LONGEST_STRIDE for stride in strides)


def has_rows(spec: Spec, evenly: bool) -> bool:
    """Whether each pixel's channels are contiguous, and if they must be, the pixels are ``evenly`` spaced."""
    contiguous = spec.shape[4] == 1 or spec.strides[4] == spec.dtype.itemsize
    return contiguous and (not evenly or len(layout.merge_axes(spec.shape[:4], spec.strides[:4])) <= 1)


def as_matrix(array: Array) -> Array:
    """Of evenly spaced pixels."""
    pixels, stride = next(iter(layout.merge_axes(array.shape[:4], array.strides[:4])), (1, 0))
    return array._view((pixels, array.shape[4]), (stride, array.itemsize))


def notes(copied: Mapping[str, bool], pieces: int) -> list[str]:
    names = ", ".join(name for name, is_copied in copied.items() if is_copied)
    found = [f"copied to put channels last or pad them: {names}"] if names else []
    if pieces > 1:
        found.append(f"in {pieces} slabs")
    return found


class Staging:
    def __init__(self, problem: ConvProblem, out: Spec, evenly: bool) -> None:
        x, w, dtype = problem.spec(problem.x), problem.spec(problem.w), problem.dtype
        self._problem, self._group_channels = problem, padded(problem.group_channels, dtype)
        self._packs_x = not is_packed(x, problem.settings.groups)
        self._packs_w = not (is_packed(w, 1) and layout.same_layout(*w[:2], Spec.dense(w.shape, dtype).strides))
        self._stages_out = not has_rows(problem.spec(out), evenly)
        self._stages_residual = bool(problem.residual and not has_rows(problem.spec(problem.residual), evenly))
        boxes = list(slabs.cut(slabs.whole(problem.pixels), self._scratch_bytes))
        self._slabs = [Slab.of(problem.geometry, box) for box in boxes]

        filters = math.prod(w.shape[:4]) * self._group_channels * dtype.itemsize
        self.workspace_bytes = max(map(self._scratch_bytes, boxes)) + filters * self._packs_w
        inputs = {"x": self._packs_x, "w": self._packs_w, "residual": self._stages_residual}
        self.notes = notes(inputs | {"the result": self._stages_out}, len(boxes))

    def run(self, launch: Launch, operands: ConvOperands, out: Array, stream: Stream) -> None:
        problem = self._problem
        x, w, out = map(problem.view, (operands.x, operands.w, out))
        filters = packing.pack(w, 1, self._group_channels, stream) if self._packs_w else w
        residual = None if operands.residual is None else problem.view(operands.residual)

        def run_slab(slab: Slab) -> None:  # its scratch is freed before the next one's is taken
            source, target = slabs.part(x, slab.inputs), slabs.part(out, slab.outputs)
            addend = None if residual is None else slabs.part(residual, slab.outputs)
            if self._packs_x:
                source = packing.pack(source, problem.settings.groups, self._group_channels, stream)
            if addend is not None and self._stages_residual:
                addend = copies.clone(addend, addend._type, stream)
            landing = arrays.new(stream, target.shape, target._type, purpose="scratch") if self._stages_out else target
            launch(Staged(source, filters, operands.bias, addend, landing, slab.geometry), stream)
            if landing is not target:
                copies.copy(target, landing, stream)

        for slab in self._slabs:
            run_slab(slab)

    def _scratch_bytes(self, outputs: Box) -> int:
        problem = self._problem
        results = slabs.pixels(outputs) * problem.filters
        channels = problem.settings.groups * self._group_channels
        inputs = slabs.pixels(Slab.of(problem.geometry, outputs).inputs) * channels
        copied = inputs * self._packs_x + results * self._stages_residual
        return copied * problem.dtype.itemsize + results * self._stages_out * problem.out_type.itemsize


@functools.lru_cache(maxsize=1024)
def stage(problem: ConvProblem, out: Spec | None, evenly: bool) -> Staging:
    """Without ``out``, for a result that gpurt allocates. ``evenly`` is for a kernel that writes a matrix."""
    return Staging(problem, out or problem.output.spec, evenly)
