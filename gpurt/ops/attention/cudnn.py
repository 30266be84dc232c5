"""Attention and its backward pass on cuDNN's backend API."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpurt import dtypes
from gpurt.backends.protocol import Target
from gpurt.errors import UnsupportedError
from gpurt.jit.build import Variant
from gpurt.libraries.cudnn import Cudnn
from gpurt.libraries.cudnn_graph import ExecutionPlan
from gpurt.libraries.handle import MissingLibraryError
from gpurt.ops import hopper
from gpurt.ops.attention import cudnn_faults, cudnn_graphs, cudnn_staging, packing
from gpurt.ops.attention.cudnn_graphs import Layouts
from gpurt.ops.attention.cudnn_staging import Staging
from gpurt.ops.attention.problem import AttentionOperands, AttentionProblem
from gpurt.ops.outputs import TupleOutput, arrays_of
from gpurt.ops.specs import Spec
from gpurt.runtime import handles, scratch
from gpurt.runtime.buffers import Buffer, Loan
from gpurt.runtime.devices import Device
from gpurt.runtime.ordering import Ordered, Usage
from gpurt.runtime.streams import Stream

NAME = "cudnn"

_LARGEST_HEAD, _EXACT_INDICES = 256, 1 << 24  # it compares some positions in float32
_SMALLEST_SCALE, _LARGEST_GRID = 1e-30, 65535
_SMALL_MASK_BYTES = 64 << 20


class _Built(NamedTuple):
    plan: ExecutionPlan
    keeper: Buffer  # listed among a run's reads, it keeps the plan for as long as the device or a graph may need it


@functools.lru_cache(maxsize=256)
def _build(device: Device, layouts: Layouts) -> _Built | str:
    try:
        plan = cudnn_graphs.build(handles.for_planning(device, Cudnn), layouts)
    except UnsupportedError as error:
        return f"has no engine for this problem: {error}"
    usage = Usage(is_internal=True)
    return _Built(plan, Buffer(device, 0, 0, Loan(device, plan, usage), usage))


def _result_names(problem: AttentionProblem) -> tuple[str, ...]:
    return problem.output.names if isinstance(problem.output, TupleOutput) else ("result",)


@functools.lru_cache(maxsize=1024)
def _stage(problem: AttentionProblem, *results: Spec) -> Staging:
    """Without ``results``, for those that gpurt allocates."""
    output = problem.output
    specs = results or [each.spec for each in (output.parts if isinstance(output, TupleOutput) else (output,))]
    return Staging(problem, dict(zip(_result_names(problem), specs, strict=True)))


def _both_directions(problem: AttentionProblem) -> list[AttentionProblem]:
    """The same two, whichever of them is given."""
    out, stats = Spec.dense(problem.out_shape, problem.dtype), Spec.dense(problem.q.shape[:3], dtypes.FLOAT32)
    forward = problem._replace(dout=None, result=None, stats=None, returns_stats=True)
    return [forward, problem._replace(dout=out, result=out, stats=stats, returns_stats=False)]


def _distinct(spec: Spec) -> int:
    return math.prod(extent for extent, stride in zip(spec.shape, spec.strides, strict=True) if stride)


def _known_limit(problem: AttentionProblem, library: Cudnn) -> str | None:
    queries, keys = problem.scores_shape[2:]
    sizes = problem.q.shape[3], problem.v.shape[3]
    if not problem.device.info.matrix_types:
        return f"needs sm_80 or later, and this is {problem.device.info.arch}"
    if problem.dtype is dtypes.FLOAT32:
        return "needs bfloat16 or float16"
    if 0 in (*problem.scores_shape, *sizes) or keys == 1 or max(queries, keys) > _EXACT_INDICES // 4:
        return f"needs more than one key, and at most {_EXACT_INDICES // 4:,} queries or keys"
    if max(problem.q.shape[:2]) > _LARGEST_GRID:
        return f"takes a batch, and heads, of at most {_LARGEST_GRID:,}"
    dropout = problem.settings.dropout
    if dropout and (queries == 1 or (dropout * 16 % 1 and problem.device.info.arch != hopper.ARCH)):
        return "needs several queries for dropout and, except on Hopper, a rate that is a multiple of 1/16"
    if problem.settings.scale < _SMALLEST_SCALE:
        return "needs a positive scale, since it finds the largest score before it scales"
    if any(size % 8 or size > _LARGEST_HEAD for size in sizes):
        return f"needs head sizes that are multiples of 8, up to {_LARGEST_HEAD}"
    if problem.mask and problem.mask.dtype in (dtypes.BFLOAT16, dtypes.FLOAT32):
        return f"takes no {problem.mask.dtype} mask, whose lowest values would overflow in it; pass a boolean one"
    if problem.adds_mask and problem.is_backward:
        return "takes no added mask in the backward pass, since a huge one would spoil its gradients"
    if problem.mask and cudnn_staging.mask_bytes(problem) > max(4 * _distinct(problem.mask), _SMALL_MASK_BYTES):
        return "would need this mask spread over all the queries and keys"
    return cudnn_faults.refusal(problem, library._release, problem.device.info.arch)


def exists_for(device: Device) -> bool:
    """Unlike ``refusal``, it loads no library and builds no plan."""
    return device._backend.NAME in Cudnn._TABLES


def refusal(problem: AttentionProblem) -> str | None:
    try:
        library = handles.for_planning(problem.device, Cudnn)
    except MissingLibraryError as error:
        return str(error)
    # Only one implementation can drop the same weights twice.
    directions = _both_directions(problem) if problem.settings.dropout else [problem]
    if reason := next(filter(None, (_known_limit(each, library) for each in directions)), None):
        return reason
    for each in directions:
        if isinstance(built := _build(problem.device, _stage(each).layouts), str):
            return built
    return None


def default_variants(target: Target) -> list[Variant]:
    return cudnn_staging.default_variants() if target.async_copies and target.matrix_types else []


class _Runner:
    name = ""

    def __init__(self, problem: AttentionProblem) -> None:
        self._problem, self._names = problem, _result_names(problem)
        self._written = {*self._names, "delta", "dq_sums"} if problem.is_backward else {"result", "stats"}
        usual = _stage(problem)
        self.description = "cuDNN's flash attention"
        if usual.copied:
            self.description += f"; copied to suit it: {', '.join(usual.copied)}"
        self.workspace_bytes = usual.workspace_bytes + self._built(usual).plan.workspace_bytes

    def _built(self, staging: Staging) -> _Built:
        if isinstance(built := _build(self._problem.device, staging.layouts), str):
            raise UnsupportedError(f"attention: {NAME} {built}")
        return built

    def __call__(self, operands: AttentionOperands, out: Any, stream: Stream) -> None:
        results = dict(zip(self._names, arrays_of(out), strict=True))
        operands = packing.on_device(operands, stream)
        staging = _stage(self._problem, *map(Spec.of, results.values()))
        plan, keeper = self._built(staging)
        found = staging.before(operands, results, stream)
        workspace, owned = scratch.own_workspace(stream, plan.workspace_bytes)
        reads = [array._buffer for name, array in found.items() if name not in self._written]
        writes = [array._buffer for name, array in found.items() if name in self._written]
        addresses = {name: array._ptr for name, array in found.items()}
        library = handles.of(stream, Cudnn)
        with Ordered(stream, [*reads, keeper], [*writes, *owned]):
            plan.run(library, addresses, {"scale": self._problem.settings.scale}, workspace)
        staging.after(operands, results, found, stream)


def runners(problem: AttentionProblem) -> Iterator[_Runner]:
    yield _Runner(problem)
