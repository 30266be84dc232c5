"""conv3d on any device, as an implicit product, through kernels_src/conv3d/portable.cu."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator

from gpurt.backends.protocol import Target
from gpurt.dtypes import FLOAT32, DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div, round_up
from gpurt.ops import divisors, matrices, specs, tiling
from gpurt.ops.conv3d import depthwise, geometry, naive, packing, staging
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.staging import Staged
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.operands import FLOATS
from gpurt.ops.specs import Spec
from gpurt.ops.tiling import Tiling
from gpurt.runtime import elementwise, kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

NAME = "portable"

_WINDOW_BYTES = 16
_MASK_BITS = 31  # one for each tap of each axis
_INPUT = struct.Struct("Q4I12sI")


def refusal(problem: ConvProblem) -> str | None:
    return None


def _width(shape: Tiling) -> int:
    """The filters in a tile: those columns that its warps cover."""
    return shape.columns // shape.warp_columns * shape.warp_columns


def _tilings(target: Target, dtype: DType, tf32: bool, filters: int, few_tiles: bool) -> list[Tiling]:
    tall, short = (tiling.choose(target, dtype, tf32, few_rows, chunked=True) for few_rows in (False, True))
    if filters <= 64:
        columns = max(specs.bucket(filters), 16)
        narrow = tall._replace(columns=columns, warp_rows=32, warp_columns=columns)
        found = [narrow, narrow._replace(stages=2), narrow._replace(rows=256, warp_rows=64, stages=2)]
    else:
        if round_up(filters, 96) < round_up(filters, 128):
            tall = tall._replace(warp_columns=48)
        half = tall._replace(columns=64, warp_rows=32, warp_columns=64)
        found = [short, half, tall] if few_tiles else [tall, half, short]
        if target.async_copies and few_tiles:
            # A lone block on each multiprocessor waits at every barrier, so the steps are few and long.
            square = short._replace(rows=64, columns=64, depth=2 * short.depth)
            found = [square, square._replace(warp_rows=16), *found]
        elif target.async_copies and tall.warp_rows == 64:
            found.append(tall._replace(rows=256))  # reads a quarter less from L2
    return [each for each in dict.fromkeys(found) if _shared_bytes(each, dtype) <= target.shared_bytes]


def _shared_bytes(shape: Tiling, dtype: DType, keeps_sums: bool = False) -> int:
    stages = shape.stages * (shape.rows + shape.columns) * shape.depth * dtype.itemsize
    return max(shape.shared_bytes(dtype, FLOAT32 if keeps_sums else dtype), stages + shape.rows * _WINDOW_BYTES)


def _variant(
    shape: Tiling, dtype: DType, bias: DType | None = None, activation: str | None = None, **flags: bool
) -> Variant:
    defines: dict[str, str | int] = {
        "in": dtype.in_kernels,
        "bias": (bias or dtype).in_kernels,
        "has_bias": int(bool(bias)),
    }
    defines |= {name: int(flags.get(name, False)) for name in ("has_residual", "replicate", "masked", "cached", "tf32")}
    keeps_sums = flags.get("keeps_sums", False)
    defines["out"] = (FLOAT32 if keeps_sums else dtype).in_kernels
    sizes = {"tiling": shape.define(), "shared_bytes": _shared_bytes(shape, dtype, keeps_sums)}
    return Variant.of("conv3d/portable.cu", "conv3d", **defines | sizes, activation=activation or "none")  # type: ignore[arg-type]


def default_variants(target: Target) -> list[Variant]:
    cases = [(dtype, 128) for dtype in FLOATS] + [(FLOATS[0], filters) for filters in (32, 64, 96)]
    own = [_variant(_tilings(target, dtype, False, count, False)[0], dtype, masked=True) for dtype, count in cases]
    return [*own, *depthwise.default_variants(), *packing.default_variants()]


def pack_input(x: Array, groups: int, filter_size: int) -> bytes:
    """See kernels_src/conv3d/windows.cuh."""
    sample, *strides = (
        stride // CHUNK_BYTES * (extent > 1) for extent, stride in zip(x.shape[:4], x.strides, strict=False)
    )
    group_chunks = divisors.pack(x.shape[4] // groups * x.itemsize // CHUNK_BYTES)
    return _INPUT.pack(x._ptr, *strides, sample, group_chunks, filter_size * x.itemsize // CHUNK_BYTES)


class _Runner:
    def __init__(self, problem: ConvProblem, shape: Tiling, cached: bool = False) -> None:
        self._problem, self._shape, settings = problem, shape, problem.settings
        flags = {
            "has_residual": bool(problem.residual),
            "replicate": settings.padding_mode == "replicate",
            "masked": settings.padding_mode == "zeros" and sum(axis.taps for axis in problem.geometry) <= _MASK_BITS,
            "cached": cached,
            "tf32": problem.tf32,
            "keeps_sums": problem.keeps_sums,
        }
        bias = problem.bias.dtype if problem.bias else None
        self._variant = _variant(shape, problem.dtype, bias, settings.activation, **flags)
        usual = staging.stage(problem, None, evenly=True)
        tiles = shape._replace(columns=_width(shape)).describe(problem.device.info, problem.dtype, problem.tf32)
        self.name = f"{shape.define()} cached" if cached else shape.define()
        notes = ["x is read through L1", *usual.notes] if cached else usual.notes
        self.description = "; ".join([f"an implicit product of {tiles}", *notes])
        self.workspace_bytes = usual.workspace_bytes

    def __call__(self, operands: ConvOperands, out: Array, stream: Stream) -> None:
        staging.stage(self._problem, Spec.of(out), evenly=True).run(self._launch, operands, out, stream)

    def _launch(self, staged: Staged, stream: Stream) -> None:
        x, w, bias, _, _, axes = staged
        residual = None if staged.residual is None else staging.as_matrix(staged.residual)
        out = staging.as_matrix(staged.out)
        shape, device, groups = self._shape, stream.device, self._problem.settings.groups
        source = pack_input(x, groups, w.size // len(w))
        addends = matrices.pack(None if bias is None else bias[None]), matrices.pack(residual)
        pixels, filters = len(out), len(w) // groups
        values = matrices.pack(out), source, w._ptr, *addends, geometry.pack(axes), pixels, groups, filters
        blocks = elementwise.grid(device, ceil_div(pixels, shape.rows) * groups * ceil_div(filters, _width(shape)))
        reads = [each._buffer for each in staged[:4] if each is not None]
        threads, shared = shape.threads(device.info), _shared_bytes(shape, x._type, self._problem.keeps_sums)
        kernels.own(device, self._variant)._submit(stream, blocks, threads, shared, values, reads, [out._buffer])


def runners(problem: ConvProblem) -> Iterator[_Runner | depthwise.Runner | naive.Runner]:
    info, groups = problem.device.info, problem.settings.groups
    filters = problem.filters // groups
    if problem.has_thin_groups:
        is_depthwise = problem.group_channels == 1 and not problem.keeps_sums
        yield depthwise.Runner(problem) if is_depthwise else naive.Runner(problem)
    few_tiles = ceil_div(math.prod(problem.pixels), 128) * groups * ceil_div(filters, 128) < info.multiprocessors
    shapes = _tilings(info, problem.dtype, problem.tf32, filters, few_tiles)
    shapes = [each for each in shapes if _shared_bytes(each, problem.dtype, problem.keeps_sums) <= info.shared_bytes]
    yield from (_Runner(problem, shape) for shape in shapes)
    if info.async_copies and filters <= 64:  # L2 limits a narrow tile, and neighbouring taps read the same lines
        yield from (_Runner(problem, shape, cached=True) for shape in shapes)
