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
from gpurt.runtime import Device, View, importing

FORWARD, BACKWARD = "attention", "attention_backward"


class Options(NamedTuple):
    causal: Any = False
    scale: Any = None
    window: Any = None
    dropout: Any = 0.0

    @property
    def from_end(self) -> bool:
        """Whether the diagonal ends at the last query and key. Otherwise it starts at the first."""
        return bool(self.causal == "bottom_right")

    @property
    def band(self) -> tuple[int | None, int | None]:
        """The keys that a query sees to the left of the diagonal and to its right. None is all."""
        left, right = self.window or (None, None)
        return left, 0 if self.causal else right

    def checked(self, op: str, head: int) -> Self:
        causal, scale, window, dropout = self
        if isinstance(causal, str):
            corner = settings.one_of(causal, ("top_left", "bottom_right"), f"{op}: causal")
            causal = True if corner == "top_left" else corner
        elif not isinstance(causal, int | np.bool_) or causal not in (True, False):
            raise ValueError(f'{op}: causal is {causal!r}; use False, True or "bottom_right"')
        scale = 1 / math.sqrt(head or 1) if scale is None else symbols.apply(_as_float, scale, f"{op}: scale")
        if not 0 <= (dropout := symbols.apply(_as_float, dropout, f"{op}: dropout")) < 1:
            raise ValueError(f"{op}: dropout is {dropout}, and must be at least 0 and less than 1")
        return type(self)(causal if isinstance(causal, str) else bool(causal), scale, _window(op, window), dropout)


class AttentionOperands(NamedTuple):
    q: View
    k: View
    v: View
    mask: View | None
    dout: View | None  # these three for the backward pass
    output: View | None
    stats: View | None
    q_lengths: View | Ints | None  # on the device, or checked and on the host
    kv_lengths: View | Ints | None
    seed: View | int | None
    unread: int = 0  # 1 if an array on the device was given as the seed, and there is no dropout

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
        return [each and each.bucket() for each in self[1:6]], sizes, self.settings._replace(scale=None)

    def operands(self, make: Callable[[Spec], View]) -> AttentionOperands:
        q, k, v = map(make, self[1:4])
        mask, dout, output, stats = (make(each) if each else None for each in self[4:8])
        queries, keys = ((each.shape[2],) * each.shape[0] if self.has_lengths else None for each in (q, k))
        seed = 0 if self.settings.dropout else None
        return AttentionOperands(q, k, v, mask, dout, output, stats, queries, keys, seed)

    def __str__(self) -> str:
        return f"{self.dtype} q {list(self.q.shape)}, k {list(self.k.shape)}, v {list(self.v.shape)} on {self.device}"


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
    mask, lengths, seed = (options.pop(name, None) for name in ("mask", "lengths", "seed"))
    tensors |= {} if mask is None else {"mask": mask}
    found = {name: importing.view(tensor, f"{op}: {name}") for name, tensor in tensors.items()}
    q, arrays = found["q"], [found.get(name) for name in AttentionOperands._fields[:7]]
    given = Options(**options).checked(op, q.shape[-1] if q.shape else 0)
    if lengths is not None and not (isinstance(lengths, tuple | list) and len(lengths) == 2):
        raise TypeError(f"{op}: lengths must be a pair (q, kv), each with an entry for every batch element, or None")
    q_lengths, kv_lengths = lengths or (None, None)
    specs, has_lengths = [each and Spec.of(each) for each in arrays], q_lengths is not None or kv_lengths is not None
    _check(op, problem := AttentionProblem._make((q.device, *specs, has_lengths, given, returns_stats)))
    lengths = _lengths(op, "q", q_lengths, problem.q), _lengths(op, "kv", kv_lengths, problem.k)
    is_array = isinstance(seed, View) or (importing.is_array(seed) and not isinstance(seed, np.ndarray))
    seeding = (_seed(op, seed), 0) if given.dropout else (None, int(is_array))
    operands = AttentionOperands._make((*arrays, *lengths, *seeding))
    checks.common_device(op, operands.arrays())
    return problem, operands


def _check(op: str, problem: AttentionProblem) -> None:
    (q, k, v), dtype = problem[1:4], checks.check_type(f"{op}: q", problem.dtype, FLOATS)
    for name, spec in (("k", k), ("v", v), ("dout", problem.dout), ("output", problem.result)):
        if spec and spec.dtype is not dtype:
            raise TypeError(f"{op}: q is {dtype} but {name} is {spec.dtype}; convert one with astype")
    if fault := _shape_fault(q.shape, k.shape, v.shape):
        raise ValueError(f"{op}: q has shape {q.shape}, k {k.shape} and v {v.shape}, but {fault}")
    limits.check_elements(op, q=q.shape, k=k.shape, v=v.shape, result=problem.out_shape)
    if mask := problem.mask:
        checks.check_type(f"{op}: mask", mask.dtype, (dtypes.BOOL, *FLOATS))
        if layout.broadcast_strides(mask.shape, mask.strides, problem.scores_shape) is None:
            raise ValueError(f"{op}: mask has shape {mask.shape}, and must broadcast to {problem.scores_shape}")
    wanted = problem.out_shape, problem.out_shape, q.shape[:3]
    for name, spec, shape in zip(("dout", "output", "stats"), problem[5:8], wanted, strict=True):
        if spec and spec.shape != shape:
            raise ValueError(f"{op}: {name} has shape {spec.shape}, and must be {shape}")
    if problem.stats:
        checks.check_type(f"{op}: stats", problem.stats.dtype, (dtypes.FLOAT32,))


def _shape_fault(q: Ints, k: Ints, v: Ints) -> str | None:
    if not len(q) == len(k) == len(v) == 4:
        return "each must be [batch, heads, seq, dim]"
    symbols.pin((q[1::2], k[1::2], v[1::2]))  # A model fixes its heads and their sizes, which choose the kernels.
    if k[:3] != v[:3] or q[0] != k[0] or q[3] != k[3]:
        return "all must share the batch, q and k the dim, and k and v the heads and seq"
    if not k[1] or not q[1] or q[1] % k[1]:
        return "each needs a head, and k's heads must divide q's"
    if max(q[3], v[3]) > limits.MAX_HEAD:
        return f"a head may have at most {limits.MAX_HEAD:,} features"
    if any(extent > MAX_EXTENT for extent in ((q[0] or 1) * q[1], q[2] * (q[1] // k[1]), k[2])):
        return f"no axis, nor batch x heads, nor a group's queries may pass {MAX_EXTENT:,}"
    return None


def _lengths(op: str, side: str, given: Any, operand: Spec) -> View | Ints | None:
    """Those on the host are checked. Those on the device are clipped by whoever reads them."""
    if given is None:
        return None
    what, (batch, _, longest, _) = f"{op}: the {side} lengths", operand.shape
    if isinstance(given, range) and given[batch:]:  # It must not become a tuple first.
        raise ValueError(f"{what} are {given}, and must have shape ({batch},)")
    if isinstance(given, np.ndarray) and given.ndim == 1 and given.shape != (batch,):  # Nor must this.
        raise ValueError(f"{what} have shape {given.shape}, and must be ({batch},)")
    if isinstance(given, list | tuple) and any(getattr(each, "ndim", 1) == 0 for each in given):  # such as 0-d tensors
        return _lengths(op, side, np.asarray(given), operand)
    listed = checks.host_integers(given, f"{op}: the list of {side} lengths")
    found = importing.view(given, what) if listed is None else listed
    if (shape := found.shape if isinstance(found, View) else (len(found),)) != (batch,):
        raise ValueError(f"{what} have shape {shape}, and must be ({batch},)")
    if isinstance(found, View) and found.dtype.kind not in "iu" and batch:
        raise TypeError(f"{what} are {found.dtype}, and must be integers")
    if listed:
        symbols.apply(_check_lengths, what, listed, longest)
    return found


def _check_lengths(what: str, lengths: Ints, longest: int) -> None:
    if min(lengths) < 0 or max(lengths) > longest:
        raise ValueError(f"{what} run from {min(lengths)} to {max(lengths)}, and must lie from 0 to {longest}")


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


def _window(op: str, window: Any) -> tuple[int | None, ...] | None:
    if window is None:
        return None
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    sides = [None if side is None else as_int(side, f"{op}: window") for side in window] if is_pair else []
    if not is_pair or any(side is not None and side < 0 for side in sides):
        raise ValueError(f"{op}: window is {window}; use (left, right), each a number of keys or None for all")
    return tuple([None if side is None or side >= MAX_EXTENT else side for side in sides])
