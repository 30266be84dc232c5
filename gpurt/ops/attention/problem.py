"""Checks the arguments of attention and of its backward pass, and describes them."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpurt import dtypes, layout
from gpurt.dtypes import DType
from gpurt.layout import Ints
from gpurt.ops import limits
from gpurt.ops.attention.options import Options
from gpurt.ops.operands import FLOATS, MAX_EXTENT, Operand, Values, cached_checks, check_type, common_device, present
from gpurt.ops.outputs import ArrayOutput, TupleOutput
from gpurt.ops.specs import Spec
from gpurt.runtime import importing
from gpurt.runtime.arrays import Array
from gpurt.runtime.devices import Device

FORWARD, BACKWARD = "attention", "attention_backward"

Lengths: TypeAlias = Array | Values | None  # Values are int32, on the host


class AttentionOperands(NamedTuple):
    q: Array
    k: Array
    v: Array
    mask: Array | None
    dout: Array | None  # these three for the backward pass
    output: Array | None
    stats: Array | None
    q_lengths: Lengths
    kv_lengths: Lengths
    seed: Array | int | None

    def arrays(self) -> dict[str, Array]:
        return present(self._fields, self)


class AttentionProblem(NamedTuple):
    device: Device
    q: Spec
    k: Spec
    v: Spec
    mask: Spec | None
    dout: Spec | None
    result: Spec | None  # the forward pass's
    stats: Spec | None
    has_lengths: bool
    settings: Options
    returns_stats: bool

    @property
    def dtype(self) -> DType:
        return self.q.dtype

    @property
    def is_backward(self) -> bool:
        return self.dout is not None

    @property
    def adds_mask(self) -> bool:
        return self.mask is not None and self.mask.dtype is not dtypes.BOOL

    @property
    def scores_shape(self) -> Ints:
        return *self.q.shape[:3], self.k.shape[2]

    @property
    def out_shape(self) -> Ints:
        return *self.q.shape[:3], self.v.shape[3]

    @property
    def group(self) -> int:
        """The heads that share each head of keys."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def output(self) -> ArrayOutput | TupleOutput:
        if self.is_backward:
            return TupleOutput(("dq", "dk", "dv"), tuple([ArrayOutput(each.shape, self.dtype) for each in self[1:4]]))
        out, stats = ArrayOutput(self.out_shape, self.dtype), ArrayOutput(self.q.shape[:3], dtypes.FLOAT32)
        return TupleOutput(("result", "stats"), (out, stats)) if self.returns_stats else out

    def options(self) -> dict[str, Any]:
        return self.settings._asdict() | ({} if self.is_backward else {"return_stats": self.returns_stats})

    def fixed(self) -> dict[str, Any]:
        return {"the device": self.device, "the dtype": self.dtype, "the head size": self.q.shape[3]}

    def bucket(self) -> object:
        sizes = self.q.shape[3], self.v.shape[3], self.has_lengths
        return [each and each.bucket() for each in self[1:6]], sizes, self.settings._replace(scale=None)

    def operands(self, make: Callable[[Spec], Array]) -> AttentionOperands:
        q, k, v = map(make, self[1:4])
        mask, dout, output, stats = (make(each) if each else None for each in self[4:8])
        lengths = (np.full(len(each), each.shape[2], np.int32) if self.has_lengths else None for each in (q, k))
        return AttentionOperands(q, k, v, mask, dout, output, stats, next(lengths), next(lengths), 0)

    def __str__(self) -> str:
        return f"{self.dtype} q {list(self.q.shape)}, k {list(self.k.shape)}, v {list(self.v.shape)} on {self.device}"


def describe(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    mask: Operand | None = None,
    window: Sequence[int | None] | None = None,
    lengths: Sequence[Any] | None = None,
    dropout: float = 0.0,
    seed: int | Operand | None = None,
    return_stats: bool = False,
) -> tuple[AttentionProblem, AttentionOperands]:
    given = Options(causal, scale, window, dropout)
    return _describe(FORWARD, (q, k, v, mask, None, None, None), lengths, seed, given, bool(return_stats))


def describe_backward(
    dout: Operand,
    q: Operand,
    k: Operand,
    v: Operand,
    output: Operand,
    stats: Operand,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    mask: Operand | None = None,
    window: Sequence[int | None] | None = None,
    lengths: Sequence[Any] | None = None,
    dropout: float = 0.0,
    seed: int | Operand | None = None,
) -> tuple[AttentionProblem, AttentionOperands]:
    given = Options(causal, scale, window, dropout)
    return _describe(BACKWARD, (q, k, v, mask, dout, output, stats), lengths, seed, given, False)


def _describe(
    op: str, tensors: Sequence[Operand], lengths: Any, seed: Any, given: Options, returns_stats: bool
) -> tuple[AttentionProblem, AttentionOperands]:
    optional = ("mask",) if op == BACKWARD else AttentionOperands._fields[3:]
    arrays: list[Any] = [
        None if tensor is None and name in optional else importing.view(tensor, f"{op}: {name}")
        for name, tensor in zip(AttentionOperands._fields, tensors, strict=False)
    ]
    given = given.checked(op, arrays[0].shape[-1] if arrays[0].shape else 0)
    specs = [None if array is None else Spec.of(array) for array in arrays]
    if lengths is not None and not (isinstance(lengths, tuple | list) and len(lengths) == 2):
        raise TypeError(f"{op}: lengths must be a pair (q, kv), each with an entry for every batch element, or None")
    q_lengths, kv_lengths = lengths or (None, None)
    has_lengths = q_lengths is not None or kv_lengths is not None
    problem = _problem(op, arrays[0].device, *specs, has_lengths, given, returns_stats)
    arrays += _lengths(op, "q", q_lengths, problem.q), _lengths(op, "kv", kv_lengths, problem.k)
    operands = AttentionOperands._make((*arrays, _seed(op, seed) if problem.settings.dropout else None))
    common_device(op, operands.arrays())
    return problem, operands


@cached_checks
def _problem(op: str, device: Device, q: Spec, k: Spec, v: Spec, *others: Any) -> AttentionProblem:
    problem = AttentionProblem(device, q, k, v, *others)
    dtype = check_type(f"{op}: q", q.dtype, FLOATS)
    for name, spec in (("k", k), ("v", v), ("dout", problem.dout), ("output", problem.result)):
        if spec and spec.dtype is not dtype:
            raise TypeError(f"{op}: q is {dtype} but {name} is {spec.dtype}; convert one with astype")
    shapes = f"{op}: q has shape {q.shape}, k {k.shape} and v {v.shape}"
    if not len(q.shape) == len(k.shape) == len(v.shape) == 4:
        raise ValueError(f"{shapes}, but each must be [batch, heads, seq, dim]")
    if k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise ValueError(f"{shapes}, but all must share the batch, q and k the dim, and k and v the heads and seq")
    if not k.shape[1] or not q.shape[1] or q.shape[1] % k.shape[1]:
        raise ValueError(f"{shapes}, but each needs a head, and k's heads must divide q's")
    if max(q.shape[3], v.shape[3]) > limits.MAX_HEAD:
        raise ValueError(f"{shapes}, but a head may have at most {limits.MAX_HEAD:,} features")
    if max((q.shape[0] or 1) * q.shape[1], q.shape[2] * problem.group, k.shape[2]) > MAX_EXTENT:
        raise ValueError(f"{shapes}, but no axis, nor batch x heads, nor a group's queries may pass {MAX_EXTENT:,}")
    limits.check_elements(op, q=q.shape, k=k.shape, v=v.shape, result=problem.out_shape)
    if mask := problem.mask:
        check_type(f"{op}: mask", mask.dtype, (dtypes.BOOL, *FLOATS))
        if layout.broadcast_strides(mask.shape, mask.strides, problem.scores_shape) is None:
            raise ValueError(f"{op}: mask has shape {mask.shape}, and must broadcast to {problem.scores_shape}")
    wanted = problem.out_shape, problem.out_shape, q.shape[:3]
    for name, spec, shape in zip(("dout", "output", "stats"), problem[5:8], wanted, strict=True):
        if spec and spec.shape != shape:
            raise ValueError(f"{op}: {name} has shape {spec.shape}, and must be {shape}")
    if problem.stats:
        check_type(f"{op}: stats", problem.stats.dtype, (dtypes.FLOAT32,))
    return problem


def _lengths(op: str, side: str, given: Any, operand: Spec) -> Lengths:
    """Those on the host are checked. Those on the device are clipped by whoever reads them."""
    if given is None:
        return None
    what, (batch, _, longest, _) = f"{op}: the {side} lengths", operand.shape
    if isinstance(given, range) and given[batch:]:  # before it becomes an array
        raise ValueError(f"{what} are {given}, and must have shape ({batch},)")
    found = np.asarray(given) if isinstance(given, list | tuple | range | np.ndarray) else importing.view(given, what)
    if found.shape != (batch,):
        raise ValueError(f"{what} have shape {found.shape}, and must be ({batch},)")
    if batch and (found._type.kind if isinstance(found, Array) else found.dtype.kind) not in "iu":
        raise TypeError(f"{what} are {found.dtype}, and must be integers")
    if isinstance(found, Array):
        return found
    if batch and not 0 <= found.min() <= found.max() <= longest:
        raise ValueError(f"{what} run from {found.min()} to {found.max()}, and must lie from 0 to {longest}")
    return found.astype(np.int32)


def _seed(op: str, seed: Any) -> Array | int:
    if seed is None:
        raise ValueError(f"{op}: dropout needs a seed, so that the backward pass can drop the same weights")
    if isinstance(seed, numbers.Integral):
        return int(seed) % 2**64
    array = None if isinstance(seed, numbers.Number | str) else importing.view(seed, f"{op}: seed")
    if array is None or array._type is not dtypes.INT64 or array.size != 1:
        raise TypeError(f"{op}: seed must be an integer, or an array of one int64")
    return array
