"""Brings the weight gradient's operands into the form that the matrix kernels take, a slab at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from gpurt import dtypes
from gpurt.ops.conv3d import packing, slabs, staging
from gpurt.ops.conv3d.geometry import Geometry
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.ops.conv3d.slabs import Box, Slab
from gpurt.runtime import arrays, copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream


class Staged(NamedTuple):
    """One slab's operands. In x and dy, each group's channels are contiguous and fill whole chunks."""

    x: Array
    dy: Array
    dw: Array  # with any strides
    adds: bool  # to what dw holds
    geometry: Geometry


Launch: TypeAlias = Callable[[Staged, Stream], None]


class Staging:
    def __init__(self, problem: GradientProblem, evenly: bool) -> None:
        self._forward = forward = problem.forward
        groups, x, dy = forward.settings.groups, forward.spec(forward.x), forward.spec(problem.dy)
        self._channels, self._filters = (staging.padded(each.shape[4] // groups, x.dtype) for each in (x, dy))
        self._packs_x = not staging.is_packed(x, groups)
        self._packs_dy = not (staging.is_packed(dy, groups) and staging.has_rows(dy, evenly))
        boxes = list(slabs.cut(slabs.whole(forward.pixels), self._scratch_bytes))
        self.slabs = [Slab.of(forward.geometry, box) for box in boxes]
        self.workspace_bytes = max(map(self._scratch_bytes, boxes)) + 4 * math.prod(forward.w.shape) * (len(boxes) > 1)
        self.notes = staging.notes({"x": self._packs_x, "dy": self._packs_dy}, len(boxes))

    def run(self, launch: Launch, operands: GradientOperands, out: Array, stream: Stream) -> None:
        x, dy, dw = map(self._forward.view, (operands.factor, operands.dy, out))
        total = arrays.new(stream, dw.shape, dtypes.FLOAT32, purpose="scratch") if len(self.slabs) > 1 else dw
        groups = self._forward.settings.groups

        def run_slab(slab: Slab, adds: bool) -> None:  # its scratch is freed before the next one's is taken
            inputs, outputs = slabs.part(x, slab.inputs), slabs.part(dy, slab.outputs)
            inputs = packing.pack(inputs, groups, self._channels, stream) if self._packs_x else inputs
            outputs = packing.pack(outputs, groups, self._filters, stream) if self._packs_dy else outputs
            launch(Staged(inputs, outputs, total, adds, slab.geometry), stream)

        for index, slab in enumerate(self.slabs):
            run_slab(slab, index > 0)
        if total is not dw:
            copies.copy(dw, total, stream)

    def _scratch_bytes(self, outputs: Box) -> int:
        forward = self._forward
        x = slabs.pixels(Slab.of(forward.geometry, outputs).inputs) * self._channels * self._packs_x
        dy = slabs.pixels(outputs) * self._filters * self._packs_dy
        return (x + dy) * forward.settings.groups * forward.dtype.itemsize


@functools.lru_cache(maxsize=1024)
def stage(problem: GradientProblem, evenly: bool) -> Staging:
    """``evenly`` is for a kernel that reads dy as a matrix."""
    return Staging(problem, evenly)
