"""Attention and its backward pass on cuDNN's backend API."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from gpurt import dtypes, symbols
from gpurt.backends.protocol import Target
from gpurt.bounded import Bounded
from gpurt.dispatch import Implementation, calls
from gpurt.dispatch.dry_runs import DryRun
from gpurt.errors import UnsupportedError
from gpurt.families import hopper
from gpurt.jit.build import Variant
from gpurt.layout import Ints, round_up
from gpurt.libraries.cudnn import Cudnn
from gpurt.libraries.cudnn_graph import ExecutionPlan
from gpurt.libraries.handle import MissingLibraryError
from gpurt.operands import Spec
from gpurt.ops.attention import cudnn_faults, cudnn_graphs, cudnn_ragged, cudnn_shapes, cudnn_staging
from gpurt.ops.attention.cudnn_graphs import Layouts
from gpurt.ops.attention.problem import AttentionOperands, AttentionProblem, as_tuple
from gpurt.runtime import Device, Queue, View
from gpurt.runtime.core import handles, memory
from gpurt.runtime.core.scratch import WORKSPACE_ALIGNMENT
from gpurt.runtime.core.stream_state import StreamState

_LARGEST_HEAD, _EXACT_INDICES = 256, 1 << 24  # It compares some positions in float32.
_LARGEST_GRID = 65535
_SMALL_MASK_BYTES = 64 << 20
_FEW_QUERIES, _CACHED_PLANS = 16, 256
_WRITTEN = {False: ("output", "stats"), True: ("dq", "dk", "dv", "delta", "dq_sums", "dk_heads", "dv_heads")}

# The memory orders of each layer's latest results. A refusal cannot see ``out``, and a wrong guess wastes a plan.
_result_orders: Bounded[Hashable, list[Ints | None]] = Bounded(_CACHED_PLANS)


@functools.lru_cache(maxsize=_CACHED_PLANS)
def build(device: Device, layouts: Layouts) -> tuple[ExecutionPlan, memory.Memory] | str:
    """Why there is no plan, or the plan and its keeper, which a run reads so that streams and graphs keep the plan."""
    if build.cache_info().misses % _CACHED_PLANS == 0:  # Scripts hold plans that this cache has dropped.
        calls.forget_scripts()
    try:
        plan = cudnn_graphs.build(handles.for_planning(device, Cudnn), layouts)
    except UnsupportedError as error:
        return f"has no engine for this problem: {error}"
    return plan, memory.keeper(device, plan)


def _execute(stream: StreamState, plan: ExecutionPlan, addresses: Ints, scale: float, workspace: int) -> None:
    """The step that every call runs. ``addresses`` follow the plan's names, less the scale."""
    value, at = ctypes.c_float(scale), plan.names.index("scale")
    addresses = *addresses[:at], ctypes.addressof(value), *addresses[at:]
    plan.run(handles.of(stream, Cudnn), addresses, round_up(workspace, WORKSPACE_ALIGNMENT))


def _ragged_refusal(problem: AttentionProblem) -> str | None:
    release = handles.for_planning(problem.device, Cudnn).release
    if reason := cudnn_faults.ragged_refusal(problem, release, problem.device.info.arch):
        return reason
    if problem.sequences == 0 or cudnn_ragged.planned_sequences(problem) * problem.q.shape[1] > _LARGEST_GRID:
        return f"with at least one sequence, and at most {_LARGEST_GRID // 2:,} sequences times heads"
    return None


def _staged(
    problem: AttentionProblem, operands: AttentionOperands, out: View | tuple[View, ...], stream: Queue
) -> contextlib.AbstractContextManager[tuple[Layouts, dict[str, View]]]:
    is_ragged = not _ragged_refusal(problem) and not cudnn_shapes.is_exact(problem)
    return (cudnn_ragged.staged if is_ragged else cudnn_staging.staged)(problem, operands, out, stream)


def _orders(specs: Iterable[Spec]) -> list[Ints | None]:
    return [cudnn_ragged.order_like(symbols.example(each)) if len(each.shape) == 4 else None for each in specs]


def _orders_key(problem: AttentionProblem) -> Hashable:
    return cudnn_shapes.layer(problem), *_orders(problem[1:4])


class _Runner(NamedTuple):
    problem: AttentionProblem
    name: str = ""
    description: str = "cuDNN's flash attention"

    def __call__(self, operands: AttentionOperands, out: View | tuple[View, ...], stream: Queue) -> None:
        problem = self.problem
        _result_orders[_orders_key(problem)] = _orders(map(Spec.of, as_tuple(out)))
        with _staged(problem, operands, out, stream) as (layouts, arrays):
            if isinstance(built := build(problem.device, symbols.pin(layouts)), str):
                raise UnsupportedError(f"attention: cudnn {built}")
            plan, keeper = built
            if stream.is_dry:
                stream.note_workspace(plan.workspace_bytes)
                return
            workspace = stream.obtain(plan.workspace_bytes + WORKSPACE_ALIGNMENT - memory.ALIGNMENT, "workspace")
            written = _WRITTEN[problem.is_backward]
            reads = [keeper, *(array.memory for name, array in arrays.items() if name not in written)]
            writes = [workspace, *(array.memory for name, array in arrays.items() if name in written)]
            addresses = tuple([arrays[name].address for name in plan.names if name != "scale"])
            stream.submit(_execute, (stream, plan, addresses, problem.settings.scale, workspace.address), reads, writes)


def _known_limit(problem: AttentionProblem, library: Cudnn) -> str | None:
    queries, keys = problem.scores_shape[2:]
    sizes, mask = (problem.q.shape[3], problem.v.shape[3]), problem.mask
    if not problem.device.info.matrix_types:
        return f"needs sm_80 or later, and this is {problem.device.info.arch}"
    if problem.page_table:
        return "takes no page_table; leave impl unset, or gather the pages into k and v"
    if problem.settings.softcap is not None:
        return "takes no softcap; leave impl unset"
    if problem.sinks and not problem.is_backward:
        return "takes sinks only in the backward pass; leave impl unset"
    if problem.is_packed and (condition := _ragged_refusal(problem)):
        return f"takes cu_seqlens only {condition}; leave impl unset"
    if problem.dtype is dtypes.FLOAT32:
        return "needs bfloat16 or float16"
    if 0 in (*problem.scores_shape, *sizes) or keys == 1 or symbols.maximum(queries, keys) > _EXACT_INDICES // 4:
        return f"needs more than one key, and at most {_EXACT_INDICES // 4:,} queries or keys"
    if symbols.maximum(*problem.q.shape[:2]) > _LARGEST_GRID:
        return f"takes a batch, and heads, of at most {_LARGEST_GRID:,}"
    dropout = problem.settings.dropout
    if dropout and (queries == 1 or (problem.device.info.arch != hopper.ARCH and dropout * 16 % 1)):
        return "needs several queries for dropout and, except on Hopper, a rate that is a multiple of 1/16"
    if reason := problem.settings.late_scaling_refusal():
        return reason
    if any(size % 8 or size > _LARGEST_HEAD for size in sizes):
        return f"needs head sizes that are multiples of 8, up to {_LARGEST_HEAD}"
    if mask and mask.dtype in (dtypes.BFLOAT16, dtypes.FLOAT32):
        return f"takes no {mask.dtype} mask, whose lowest values would overflow in it; pass a boolean one"
    if problem.adds_mask and problem.is_backward:
        return "takes no added mask in the backward pass, since a huge one would spoil its gradients"
    if mask and (copied := cudnn_staging.mask_copy_bytes(problem, mask)) > _SMALL_MASK_BYTES:
        distinct = math.prod(extent for extent, stride in zip(mask.shape, mask.strides, strict=True) if stride)
        if copied > 4 * distinct:
            return "would need this mask spread over all the queries and keys"
    return cudnn_faults.refusal(problem, library.release, problem.device.info.arch)


@functools.lru_cache(maxsize=_CACHED_PLANS)
def _missing_engine(problem: AttentionProblem) -> str | None:
    """Why cuDNN builds no plan for the problem. At first, each result is laid out like its operand, as for PyTorch."""
    dry = DryRun(problem.device)
    orders = _result_orders.get(_orders_key(problem)) or _orders(problem[1:4] if problem.is_backward else [problem.q])
    pairs = zip(problem.output.parts, (*orders, None), strict=False)
    out = tuple([dry.placeholder(part._replace(order=order).spec) for part, order in pairs])
    with _staged(problem, problem.operands(dry.placeholder), out, dry) as (layouts, _):
        return built if isinstance(built := build(problem.device, layouts), str) else None


def _refusal(problem: AttentionProblem) -> str | None:
    try:
        library = handles.for_planning(problem.device, Cudnn)
    except MissingLibraryError as error:
        return str(error)
    directions = [problem]
    if problem.settings.dropout:  # It must serve both passes or neither, since no other would drop the same weights.
        out, stats = Spec.dense(problem.out_shape, problem.dtype), Spec.dense(problem.q.shape[:3], dtypes.FLOAT32)
        forward = problem._replace(dout=None, result=None, stats=None, returns_stats=True)
        directions = [forward, problem._replace(dout=out, result=out, stats=stats, returns_stats=False)]
    if reason := next(filter(None, (_known_limit(each, library) for each in directions)), None):
        return reason
    for each in directions:
        # If there is a plan, the runner pins its layouts. If not, a script guards that a new shape has none either.
        if (reason := _missing_engine(symbols.example(each))) and symbols.apply(_missing_engine, each):
            return reason
    return None


def _reservation(problem: AttentionProblem) -> str | None:
    if problem.device.internal.backend.NAME in Cudnn.TABLES and problem.q.shape[2] <= _FEW_QUERIES:
        return "would build a plan for every length, so decoding is left to portable"
    return None


def _variants(target: Target) -> list[Variant]:
    return cudnn_staging.variants(target) + cudnn_ragged.VARIANTS * (target.arch == hopper.ARCH)


CUDNN = Implementation(
    "cudnn", lambda problem: [_Runner(problem)], _refusal, _variants, _reservation, is_vendor_library=True
)
