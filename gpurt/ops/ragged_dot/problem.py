"""Checks a ragged dot's arguments, and describes it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import DType, DTypeLike
from gpurt.layout import Ints, ceil_div
from gpurt.ops import matrices
from gpurt.ops.operands import FLOATS, MAX_EXTENT, Operand, Values, check_type, common_device, permits_tf32
from gpurt.ops.outputs import ArrayOutput
from gpurt.ops.specs import Spec, bucket
from gpurt.runtime import copies, importing
from gpurt.runtime.arrays import Array
from gpurt.runtime.buffers import Buffer
from gpurt.runtime.devices import Device
from gpurt.runtime.streams import Stream

Sizes: TypeAlias = Sequence[int] | Operand

_GROUP_SIZES = struct.Struct("Qqii")  # see schedule.cuh
_SIZE_TYPES = (dtypes.INT32, dtypes.INT64, dtypes.BY_NAME["uint64"])


class RaggedProblem(NamedTuple):
    device: Device
    groups: int
    m: int
    k: int
    n: int
    dtype: DType
    out_type: DType
    bias_type: DType | None
    tf32: bool
    lhs_in_place: bool  # otherwise kernels read a copy with chunked rows
    rhs_major: str  # "k" or "mn": the axis that is contiguous, or nearest to it
    rhs_chunked: bool
    rhs_strides: Ints

    @property
    def output(self) -> ArrayOutput:
        return ArrayOutput((self.m, self.n), self.out_type)

    @property
    def rhs_shape(self) -> Ints:
        return self.groups, self.k, self.n

    def most_row_tiles(self, rows: int) -> int:
        """How many tiles of up to ``rows`` rows any group sizes can need."""
        return ceil_div(self.m, rows) + max(min(self.groups, self.m) - 1, 0)

    def fixed(self) -> dict[str, Any]:
        return {
            "the device": self.device,
            "rhs's shape": self.rhs_shape,
            "the dtype": self.dtype,
            "bias": self.bias_type,
        }

    def options(self) -> dict[str, Any]:
        return {"out_dtype": self.out_type, "precision": "tf32" if self.tf32 else "highest"}

    def bucket(self) -> object:
        return [bucket(size) for size in self[1:5]], self[5:-1]

    def operands(self, make: Callable[[Spec], Array]) -> RaggedOperands:
        """The groups are as uneven as a trained router's."""
        rng = np.random.default_rng(0)
        popularity = np.exp(0.5 * rng.normal(size=self.groups))
        sizes = rng.multinomial(self.m, popularity / popularity.sum()) if self.groups else popularity
        row_bytes = matrices.padded_bytes(1, self.k, self.dtype)
        lhs = make(Spec((self.m, self.k), (row_bytes, self.dtype.itemsize), self.dtype))
        bias = make(Spec.dense((self.groups, self.n), self.bias_type)) if self.bias_type else None
        return RaggedOperands(
            lhs, make(Spec(self.rhs_shape, self.rhs_strides, self.dtype)), sizes.astype(np.int32), bias
        )

    def lhs_copy_bytes(self) -> int:
        return 0 if self.lhs_in_place else matrices.padded_bytes(self.m, self.k, self.dtype)

    def lhs_copy_note(self) -> str:
        return (
            "" if self.lhs_in_place else "; lhs is copied first, since its rows are not contiguous and 16-byte aligned"
        )

    def __str__(self) -> str:
        bias = f" + {self.bias_type} bias" if self.bias_type else ""
        shapes = f"[{self.m}, {self.k}] x [{self.groups}, {self.k}, {self.n}]"
        return f"{self.dtype} {shapes}{bias} -> {self.out_type} on {self.device}"


class RaggedOperands(NamedTuple):
    lhs: Array
    rhs: Array
    sizes: Array | np.ndarray[Any, Any]  # on the device, or checked int32 on the host
    bias: Array | None

    def arrays(self) -> dict[str, Array]:
        named = zip(("lhs", "rhs", "group_sizes", "bias"), self, strict=True)
        return {name: operand for name, operand in named if isinstance(operand, Array)}


class KernelOperands(NamedTuple):
    """The operands in the form that both kernel families read."""

    lhs: Array
    sizes: bytes
    reads: list[Buffer]

    @classmethod
    def of(cls, problem: RaggedProblem, operands: RaggedOperands, stream: Stream) -> KernelOperands:
        lhs, rhs, sizes, bias = operands
        if not problem.lhs_in_place:
            lhs = matrices.with_chunked_rows(lhs, stream)
        if not isinstance(sizes, Array):
            sizes = copies.from_small_host_array(sizes, stream)
        elif sizes._type not in _SIZE_TYPES:
            sizes = copies.clone(sizes, dtypes.INT64, stream)
        packed = _GROUP_SIZES.pack(
            sizes.ptr, sizes.strides[0] // sizes.itemsize, problem.groups, _SIZE_TYPES.index(sizes._type)
        )
        return cls(lhs, packed, [array._buffer for array in (lhs, rhs, sizes, bias) if array is not None])


def type_defines(dtype: DType, out_type: DType, bias_type: DType | None) -> dict[str, str | int]:
    bias = {"bias": (bias_type or dtype).in_kernels, "has_bias": int(bias_type is not None)}
    return {"in": dtype.in_kernels, "out": out_type.in_kernels, **bias}  # type: ignore[dict-item]


def describe(
    lhs: Operand,
    rhs: Operand,
    group_sizes: Sizes,
    bias: Operand | None = None,
    *,
    out_dtype: DTypeLike = None,
    precision: str = "highest",
) -> tuple[RaggedProblem, RaggedOperands]:
    lhs, rhs = importing.view(lhs, "ragged_dot: lhs"), importing.view(rhs, "ragged_dot: rhs")
    bias = None if bias is None else importing.view(bias, "ragged_dot: bias")
    _check_shapes(lhs, rhs, bias)
    groups, k, n = rhs.shape
    m = lhs.shape[0]
    operands = RaggedOperands(lhs, rhs, _check_sizes(group_sizes, groups, m), bias)

    dtype = check_type("ragged_dot: lhs", lhs._type, FLOATS)
    if rhs._type is not dtype:
        raise TypeError(f"ragged_dot: lhs is {dtype} but rhs is {rhs._type}; convert one with astype")
    rhs_major, rhs_chunked = _weight_order(rhs)
    problem = RaggedProblem(
        common_device("ragged_dot", operands.arrays()),
        groups,
        m,
        k,
        n,
        dtype,
        out_type=dtype if out_dtype is None else check_type("ragged_dot: out_dtype", out_dtype, FLOATS),
        bias_type=None if bias is None else check_type("ragged_dot: bias", bias._type, FLOATS),
        tf32=permits_tf32("ragged_dot", precision) and dtype is dtypes.FLOAT32,
        lhs_in_place=matrices.is_chunked(lhs, 1) and (m < 2 or lhs.strides[0] > 0),
        rhs_major=rhs_major,
        rhs_chunked=rhs_chunked,
        rhs_strides=tuple([stride if extent > 1 else 0 for extent, stride in zip(rhs.shape, rhs.strides, strict=True)]),
    )
    return problem, operands


def _check_shapes(lhs: Array, rhs: Array, bias: Array | None) -> None:
    if lhs.ndim != 2:
        raise ValueError(f"ragged_dot: lhs has shape {lhs.shape}, and must be [m, k]")
    if rhs.ndim != 3:
        raise ValueError(f"ragged_dot: rhs has shape {rhs.shape}, and must be [groups, k, n]")
    groups, k, n = rhs.shape
    if lhs.shape[1] != k:
        hint = "; for weights stored [groups, n, k], pass rhs.mT" if lhs.shape[1] == n else ""
        raise ValueError(f"ragged_dot: lhs {lhs.shape} has k = {lhs.shape[1]} but rhs {rhs.shape} has k = {k}{hint}")
    if bias is not None and bias.shape != (groups, n):
        raise ValueError(f"ragged_dot: bias has shape {bias.shape}, and must be [groups, n] = {(groups, n)}")
    if max(lhs.shape[0], groups, k, n) > MAX_EXTENT:
        raise ValueError(f"ragged_dot: lhs is {lhs.shape} and rhs {rhs.shape}, but no axis may pass {MAX_EXTENT:,}")


def _check_sizes(given: Sizes, groups: int, m: int) -> Array | np.ndarray[Any, Any]:
    sizes: Array | np.ndarray[Any, Any]
    if isinstance(given, list | tuple | range | np.ndarray):
        sizes = given if isinstance(given, np.ndarray) else np.array(given, object)  # an integer may pass 64 bits
        others = () if sizes.dtype.kind in "iu" else (size for size in sizes.flat if not _is_integer(size))
        wrong_type = next((type(size).__name__ for size in others), None)
    else:
        sizes = importing.view(given, "ragged_dot: group_sizes")
        wrong_type = None if sizes._type.kind in "iu" else sizes._type.name
    if wrong_type:
        raise TypeError(f"ragged_dot: group_sizes holds {wrong_type}, and must hold integers")
    if sizes.ndim != 1:
        raise ValueError(f"ragged_dot: group_sizes has shape {sizes.shape}, and must have one axis")
    if sizes.shape[0] != groups:
        raise ValueError(f"ragged_dot: rhs has {groups} groups but group_sizes has {sizes.shape[0]} entries")
    if isinstance(sizes, Array):
        return sizes
    values = list(map(int, sizes.tolist()))
    if min(values, default=0) < 0:
        raise ValueError(f"ragged_dot: group_sizes[{values.index(min(values))}] is {min(values)}; none may be negative")
    if sum(values) > m:
        raise ValueError(f"ragged_dot: group_sizes add up to {sum(values)}, but lhs has only {m} rows")
    return sizes.astype(np.int32)


def clipped_groups(sizes: Values, total: int) -> Iterator[slice]:
    """Each group's part of the ragged axis, as the kernels read the sizes."""
    start = 0
    for size in sizes.tolist():
        yield slice(start, start := min(start + max(size, 0), total))


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _weight_order(rhs: Array) -> tuple[str, bool]:
    if matrices.is_chunked(rhs, 1):
        return "k", True
    if matrices.is_chunked(rhs, 2):
        return "mn", True
    return "k" if abs(rhs.strides[1]) < abs(rhs.strides[2]) else "mn", False
