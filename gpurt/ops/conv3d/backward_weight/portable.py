"""The weight gradient on any device, as an implicit product, through kernels_src/conv3d/portable_weight.cu."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gpurt import dtypes
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops import matrices, specs, tiling
from gpurt.ops.conv3d import geometry, portable, shares
from gpurt.ops.conv3d import staging as forward_staging
from gpurt.ops.conv3d.backward_weight import naive, staging
from gpurt.ops.conv3d.backward_weight.staging import Staged
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.ops.operands import FLOATS
from gpurt.ops.tiling import Tiling
from gpurt.runtime import arrays, elementwise, kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

NAME = "portable"

SHORTEST_SHARE, _LONGEST_SHARE = 512, 1 << 16  # pixels; a matrix unit truncates, so a longer sum would shrink
_BLOCKS_PER_MULTIPROCESSOR = 6
_MOST_SHARE_BYTES = 256 << 20


def refusal(problem: GradientProblem) -> str | None:
    return None


def _tiling(target: Target, dtype: DType, tf32: bool, filters: int) -> Tiling:
    tall, columns = tiling.choose(target, dtype, tf32, few_rows=False, chunked=True), max(specs.bucket(filters), 32)
    return tall._replace(columns=columns, warp_rows=32, warp_columns=columns) if filters <= 64 else tall


def _variant(shape: Tiling, dtype: DType, padding_mode: str = "zeros", tf32: bool = False) -> Variant:
    defines: dict[str, str | int] = {"in": dtype.in_kernels, "tiling": shape.define(), "tf32": int(tf32)}
    defines |= {
        "replicate": int(padding_mode == "replicate"),
        "shared_bytes": shape.shared_bytes(dtype, dtypes.FLOAT32),
    }
    return Variant.of("conv3d/portable_weight.cu", "weight_gradient", **defines)


def default_variants(target: Target) -> list[Variant]:
    cases = [(dtype, 128) for dtype in FLOATS] + [(FLOATS[0], 32)]
    own = [_variant(_tiling(target, dtype, False, filters), dtype) for dtype, filters in cases]
    return [*own, *shares.default_variants()]


class _Runner:
    def __init__(self, problem: GradientProblem) -> None:
        forward, info, groups = problem.forward, problem.device.info, problem.forward.settings.groups
        self._staging, self._filters = staging.stage(problem, evenly=True), forward.filters // groups
        self._shape = shape = _tiling(info, forward.dtype, forward.tf32, self._filters)
        self._variant = _variant(shape, forward.dtype, forward.settings.padding_mode, forward.tf32)
        taps = forward.spec(forward.w).shape[1:4]
        channels = forward_staging.padded(forward.group_channels, forward.dtype)
        self._share = (forward.filters, *taps, channels)
        self._tiles = groups * ceil_div(math.prod(self._share[1:]), shape.rows) * ceil_div(self._filters, shape.columns)

        pixels, share_bytes = math.prod(forward.pixels) // len(self._staging.slabs), 4 * math.prod(self._share)
        wanted = max(info.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR // self._tiles, ceil_div(pixels, _LONGEST_SHARE))
        self._splits = max(min(wanted, pixels // SHORTEST_SHARE, _MOST_SHARE_BYTES // share_bytes), 1)
        tiles = shape.describe(info, forward.dtype, forward.tf32)
        self.name = shape.define()
        self.description = "; ".join(
            [f"an implicit product of {tiles}, in {self._splits} share(s)", *self._staging.notes]
        )
        self.workspace_bytes = self._staging.workspace_bytes + self._splits * share_bytes

    def __call__(self, operands: GradientOperands, out: Array, stream: Stream) -> None:
        self._staging.run(self._launch, operands, out, stream)

    def _launch(self, staged: Staged, stream: Stream) -> None:
        x, dy, dw, adds, axes = staged
        shape, device, groups = self._shape, stream.device, len(dw) // self._filters
        partial = arrays.new(stream, (self._splits, *self._share), dtypes.FLOAT32, purpose="scratch")
        rows = forward_staging.as_matrix(dy)
        source = portable.pack_input(x, groups, math.prod(self._share[1:]))
        sizes = len(rows), self._splits, groups, self._filters, rows.shape[1] // groups
        values = partial._ptr, source, matrices.pack(rows.T), geometry.pack(axes), *sizes
        blocks = elementwise.grid(device, self._splits * self._tiles)
        threads, shared = shape.threads(device.info), shape.shared_bytes(x._type, dtypes.FLOAT32)
        kernel = kernels.own(device, self._variant)
        kernel._submit(stream, blocks, threads, shared, values, [x._buffer, dy._buffer], [partial._buffer])
        shares.add(dw, partial[..., : dw.shape[4]], dw if adds else None, stream)


def runners(problem: GradientProblem) -> Iterator[_Runner | naive.Runner]:
    is_empty = 0 in (*problem.forward.x.shape, problem.forward.filters)
    if is_empty or problem.forward.has_thin_groups:
        yield naive.Runner(problem)
    if not is_empty:
        yield _Runner(problem)
