"""What the Hopper kernels need of a convolution, forward or backward; see kernels_src/conv3d/hopper/problem.cuh."""

from __future__ import annotations

import struct

from gpurt.backends.cuda import tensor_map
from gpurt.backends.cuda.tensor_map import TensorMap
from gpurt.ops import hopper
from gpurt.ops.conv3d import geometry, staging
from gpurt.ops.conv3d.geometry import Geometry
from gpurt.ops.conv3d.hopper.patches import Layer
from gpurt.ops.conv3d.problem import ConvProblem
from gpurt.runtime.arrays import Array

CANDIDATES = 6  # for the autotuner
TOO_WIDE = "cannot hold the input that this filter, stride and dilation reach"

_PIXELS = struct.Struct("Q4q")


def of(problem: ConvProblem, samples: int | None = None, axes: Geometry | None = None) -> Layer:
    """The whole problem, or one slab of it."""
    settings, axes = problem.settings, axes or problem.geometry
    replicates = settings.padding_mode == "replicate" and any(axis.before > 0 or axis.after > 0 for axis in axes)
    channels, filters = staging.padded(problem.group_channels, problem.dtype), problem.filters // settings.groups
    return Layer(
        samples or problem.x.shape[0],
        axes,
        settings.groups,
        channels,
        filters,
        replicates,
        problem.phasing,
        bool(problem.residual),
    )


def typical(channels: int) -> Layer:
    return Layer(1, geometry.resolve((64,) * 3, (3,) * 3, 1, 1, 1), 1, channels, channels, False)


def refusal(problem: ConvProblem) -> str | None:
    if reason := hopper.refusal(problem.device.info):
        return reason
    if problem.dtype not in hopper.WIDE_TYPES:
        return f"needs bfloat16 or float16, and the operands are {problem.dtype}"
    if 0 in (*problem.x.shape, problem.filters):
        return "needs at least one sample, channel and filter"
    return "would multiply little but padding in groups this thin" if problem.has_thin_groups else None


def pack_pixels(array: Array | None) -> bytes:
    if array is None:
        return bytes(_PIXELS.size)
    return _PIXELS.pack(array._ptr, *[stride // array._type.itemsize for stride in array.strides[:4]])


def encode(layout: TensorMap | None, array: Array) -> bytes:
    return hopper.encode(layout, array) if layout else bytes(tensor_map.NBYTES)
