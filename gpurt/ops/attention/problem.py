"""Checks the arguments of attention and of its backward pass, and describes them."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from gpurt import dtypes, layout, settings, symbols
from gpurt.dtypes import DType
from gpurt.layout import Ints, as_float, as_int
from gpurt.operands import FLOATS, MAX_EXTENT, ArrayOutput, Operand, Spec, TupleOutput, checks, limits
from gpurt.ops.attention import lengths
from gpurt.ops.attention.lengths import Integers
from gpurt.runtime import Device, View, importing

FORWARD, BACKWARD = "attention", "attention_backward"

_SOFTCAPS = 1e-20, 1e20  # Within these, a score over the cap is a normal float32.
_SMALLEST_LATE_SCALE = 1e-30
_EXCLUSIVE = {"cu_seqlens": ("lengths", "page_table", "mask"), "page_table": ("mask", "dropout")}


class Options(NamedTuple):
    causal: Any = False
    scale: Any = None
    window: Any = None
    dropout: Any = 0.0
    softcap: Any = None

    @property
    def from_end(self) -> bool:
        """Whether the diagonal ends at the last query and key. Otherwise it starts at the first."""
        return bool(self.causal == "bottom_right")

    @property
    def band(self) -> tuple[int | None, int | None]:
        """The keys that a query sees to the left of the diagonal and to its right. None is all."""
        left, right = self.window or (None, None)
        return left, 0 if self.causal else right

    def late_scaling_refusal(self) -> str | None:
        """Why a kernel that finds the largest score before it scales cannot serve."""
        if self.scale < _SMALLEST_LATE_SCALE:
            return "needs a positive scale, since it finds the largest score before it scales"
        return None

    def checked(self, op: str, head: int) -> Self:
        causal, scale, window, dropout, softcap = self
        if isinstance(causal, str):
            corner = settings.one_of(causal, ("top_left", "bottom_right"), f"{op}: causal")
            causal = True if corner == "top_left" else corner
        elif not isinstance(causal, int | np.bool_) or causal not in (True, False):
            raise ValueError(f'{op}: causal is {causal!r}; use False, True or "bottom_right"')
        scale = 1 / math.sqrt(head or 1) if scale is None else symbols.apply(_as_float, scale, f"{op}: scale")
        if not 0 <= (dropout := symbols.apply(_as_float, dropout, f"{op}: dropout")) < 1:
            raise ValueError(f"{op}: dropout is {dropout}, and must be at least 0 and less than 1")
        softcap = None if softcap is None else symbols.apply(_as_softcap, softcap, f"{op}: softcap")
        causal = causal if isinstance(causal, str) else bool(causal)
        return type(self)(causal, scale, _window(op, window), dropout, softcap)


class AttentionOperands(NamedTuple):
    q: View
    k: View
    v: View
    mask: View | None
    dout: View | None  # these three for the backward pass
    output: View | None
    stats: View | None
    q_lengths: Integers
    kv_lengths: Integers
    seed: View | int | None
    unread: int = 0  # 1 if an array on the device was given as the seed, and there is no dropout
    sinks: View | None = None
    page_table: Integers = None  # If it is on the host, its rows lie end to end.
    q_totals: Integers = None  # These two are cu_seqlens.
    kv_totals: Integers = None

    def arrays(self) -> dict[str, View]:
        return checks.present(self._fields, self)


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
    sinks: Spec | None = None
    page_table: Spec | None = None
    sequences: int | None = None  # It is None unless they are packed.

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
    def is_packed(self) -> bool:
        return self.sequences is not None

    @property
    def keys(self) -> int:
        """The most keys that a batch element can have."""
        return self.page_table.shape[1] * self.k.shape[2] if self.page_table else self.k.shape[2]

    @property
    def scores_shape(self) -> Ints:
        return *self.q.shape[:3], self.keys

    @property
    def out_shape(self) -> Ints:
        return *self.q.shape[:3], self.v.shape[3]

    @property
    def sequence_count(self) -> int:
        """The number of packed sequences, or else the batch size."""
        return self.q.shape[0] if self.sequences is None else self.sequences

    @property
    def group(self) -> int:
        """The heads that share each head of keys."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def group_rows(self) -> int:
        """The queries of all the heads in a group, which the kernels take as one matrix."""
        return self.q.shape[2] * self.group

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
        arrays = [each and each.bucket() for each in (*self[1:6], self.sinks, self.page_table)]
        sequences = self.sequences and layout.next_power_of_two(self.sequences)
        return arrays, sizes, sequences, self.settings._replace(scale=None, softcap=self.settings.softcap is not None)

    def operands(self, make: Callable[[Spec], View]) -> AttentionOperands:
        arrays = [make(each) if each else None for each in self[1:8]]
        batch, _, *extents = self.scores_shape
        full = [(each,) * batch if self.has_lengths else None for each in extents]
        totals = [None if self.sequences is None else _even_totals(each, self.sequences) for each in extents]
        sinks, table = (make(each) if each else None for each in (self.sinks, self.page_table))
        seed = 0 if self.settings.dropout else None
        return AttentionOperands._make((*arrays, *full, seed, 0, sinks, table, *totals))

    def __str__(self) -> str:
        return f"{self.dtype} q {list(self.q.shape)}, k {list(self.k.shape)}, v {list(self.v.shape)} on {self.device}"


def _even_totals(rows: int, sequences: int) -> Ints:
    return tuple([rows * index // (sequences or 1) for index in range(sequences + 1)])


def as_tuple(out: View | tuple[View, ...]) -> tuple[View, ...]:
    return out if isinstance(out, tuple) else (out,)


def describe(
    q: Operand, k: Operand, v: Operand, *, return_stats: bool = False, **options: Any
) -> tuple[AttentionProblem, AttentionOperands]:
    return _describe(FORWARD, {"q": q, "k": k, "v": v}, bool(return_stats), options)


def describe_backward(
    dout: Operand, q: Operand, k: Operand, v: Operand, output: Operand, stats: Operand, **options: Any
) -> tuple[AttentionProblem, AttentionOperands]:
    tensors = {"q": q, "k": k, "v": v, "dout": dout, "output": output, "stats": stats}
    return _describe(BACKWARD, tensors, False, options)


def _describe(
    op: str, tensors: dict[str, Operand], returns_stats: bool, options: dict[str, Any]
) -> tuple[AttentionProblem, AttentionOperands]:
    given = {name: options.pop(name, None) for name in ("mask", "sinks", "lengths", "cu_seqlens", "page_table", "seed")}
    tensors |= {name: given[name] for name in ("mask", "sinks") if given[name] is not None}
    found = {name: importing.view(tensor, f"{op}: {name}") for name, tensor in tensors.items()}
    q, sinks, arrays = found["q"], found.get("sinks"), [found.get(name) for name in AttentionOperands._fields[:7]]
    chosen = Options(**options).checked(op, q.shape[-1] if q.shape else 0)
    q_lengths, kv_lengths = lengths.pair(given["lengths"], f"{op}: lengths", "an entry for every batch element")
    has_lengths = q_lengths is not None or kv_lengths is not None
    _check_combination(op, given | {"lengths": has_lengths or None, "dropout": chosen.dropout or None})
    table, table_spec = lengths.page_table(op, given["page_table"])
    *specs, sinks_spec = (each and Spec.of(each) for each in (*arrays, sinks))
    problem = AttentionProblem._make(
        (q.device, *specs, has_lengths, chosen, returns_stats, sinks_spec, table_spec, None)
    )
    _check(op, problem)

    batch, _, queries, keys = problem.scores_shape
    counts = lengths.lengths(op, "q", q_lengths, batch, queries), lengths.lengths(op, "kv", kv_lengths, batch, keys)
    if given["cu_seqlens"] is not None and batch != 1:
        raise ValueError(f"{op}: with cu_seqlens the batch must be 1, and it is {batch}; lay the sequences end to end")
    *totals, sequences = lengths.totals(op, given["cu_seqlens"], queries, keys)
    if table_spec and table is not None and not isinstance(table, View):
        table = lengths.checked_pages(op, table, table_spec.shape, counts[1], *problem.k.shape[::2])
    seed = given["seed"]
    is_array = isinstance(seed, View) or (importing.is_array(seed) and not isinstance(seed, np.ndarray))
    seeding = (_seed(op, seed), 0) if chosen.dropout else (None, int(is_array))
    operands = AttentionOperands._make((*arrays, *counts, *seeding, sinks, table, *totals))
    checks.common_device(op, operands.arrays())
    return problem._replace(sequences=sequences), operands


def _check_combination(op: str, given: dict[str, Any]) -> None:
    if op == BACKWARD and given["page_table"] is not None:
        raise ValueError(f"{op}: page_table is for the forward pass only; gather the pages into k and v")
    for name, excluded in _EXCLUSIVE.items():
        for other in excluded:
            if given[name] is not None and given[other] is not None:
                raise ValueError(f"{op}: {name} cannot be combined with {other}")


def _check(op: str, problem: AttentionProblem) -> None:
    (q, k, v), dtype = problem[1:4], checks.check_type(f"{op}: q", problem.dtype, FLOATS)
    for name, spec in (("k", k), ("v", v), ("dout", problem.dout), ("output", problem.result)):
        if spec and spec.dtype is not dtype:
            raise TypeError(f"{op}: q is {dtype} but {name} is {spec.dtype}; convert one with astype")
    if fault := _shape_fault(q.shape, k.shape, v.shape, problem.page_table):
        raise ValueError(f"{op}: q has shape {q.shape}, k {k.shape} and v {v.shape}, but {fault}")
    limits.check_elements(op, q=q.shape, k=k.shape, v=v.shape, result=problem.out_shape)
    if mask := problem.mask:
        checks.check_type(f"{op}: mask", mask.dtype, (dtypes.BOOL, *FLOATS))
        if layout.broadcast_strides(mask.shape, mask.strides, problem.scores_shape) is None:
            raise ValueError(f"{op}: mask has shape {mask.shape}, and must broadcast to {problem.scores_shape}")
    if sinks := problem.sinks:
        checks.check_type(f"{op}: sinks", sinks.dtype, FLOATS)
        if sinks.shape != q.shape[1:2]:
            raise ValueError(f"{op}: sinks has shape {sinks.shape}, and must be {q.shape[1:2]}: a logit for each head")
    wanted = problem.out_shape, problem.out_shape, q.shape[:3]
    for name, spec, shape in zip(("dout", "output", "stats"), problem[5:8], wanted, strict=True):
        if spec and spec.shape != shape:
            raise ValueError(f"{op}: {name} has shape {spec.shape}, and must be {shape}")
    if problem.stats:
        checks.check_type(f"{op}: stats", problem.stats.dtype, (dtypes.FLOAT32,))


def _shape_fault(q: Ints, k: Ints, v: Ints, page_table: Spec | None) -> str | None:
    if not len(q) == len(k) == len(v) == 4:
        return "each must be [batch, heads, seq, dim]"
    symbols.pin((q[1::2], k[1::2], v[1::2]))  # A model fixes its heads and their sizes, which choose the kernels.
    if k[:3] != v[:3] or (not page_table and q[0] != k[0]) or q[3] != k[3]:
        if page_table:
            return "q and k must share the dim, and k and v the pages, heads and page size"
        return "all must share the batch, q and k the dim, and k and v the heads and seq"
    if not k[1] or not q[1] or q[1] % k[1]:
        return "each needs a head, and k's heads must divide q's"
    if max(q[3], v[3]) > limits.MAX_HEAD:
        return f"a head may have at most {limits.MAX_HEAD:,} features"
    if any(extent > MAX_EXTENT for extent in ((q[0] or 1) * q[1], q[2] * (q[1] // k[1]), k[2])):
        return f"no axis, nor batch x heads, nor a group's queries may pass {MAX_EXTENT:,}"
    if page_table and page_table.shape[0] != q[0]:
        return f"page_table has shape {page_table.shape}, and needs a row for each of q's batch elements"
    if page_table and any(extent > MAX_EXTENT for extent in (k[0], page_table.shape[1] * k[2])):
        return f"neither the pages nor the keys in a row of page_table may pass {MAX_EXTENT:,}"
    return None


def _seed(op: str, seed: Any) -> View | int:
    if seed is None:
        raise ValueError(f"{op}: dropout needs a seed, so that the backward pass can drop the same weights")
    if isinstance(symbols.example(seed), numbers.Integral):
        return as_int(seed, f"{op}: seed") % (1 << 64)
    array = None if isinstance(seed, numbers.Number | str) else importing.view(seed, f"{op}: seed")
    if array is None or array.dtype is not dtypes.INT64 or array.size != 1:
        raise TypeError(f"{op}: seed must be an integer, or an array of one int64")
    return array


def _as_float(value: Any, what: str) -> float:
    if not abs(as_float(value, what)) < 1e38:
        raise ValueError(f"{what} is {value}, and must be finite in float32")
    return float(value)


def _as_softcap(value: Any, what: str) -> float:
    if isinstance(value, bool) or not _SOFTCAPS[0] <= as_float(value, what) <= _SOFTCAPS[1]:
        raise ValueError(f"{what} is {value}, and must be from {_SOFTCAPS[0]} to {_SOFTCAPS[1]}, or None for no cap")
    return float(value)


def _window(op: str, window: Any) -> tuple[int | None, ...] | None:
    if window is None:
        return None
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    sides = [None if side is None else as_int(side, f"{op}: window") for side in window] if is_pair else []
    if not is_pair or any(side is not None and side < 0 for side in sides):
        raise ValueError(f"{op}: window is {window}; use (left, right), each a number of keys or None for all")
    return tuple([None if side is None or side >= MAX_EXTENT else side for side in sides])
