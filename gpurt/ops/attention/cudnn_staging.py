"""Stages attention's operands for a dense cuDNN graph, and fills in the results that it leaves undefined.

cuDNN multiplies the rows past a length by zero, so a NaN there would spread. It need not write the results' rows there.
Nor can its backward pass subtract the stat of a row that attends to nothing, which is minus infinity.
It has no engine that leaves the stats out.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from gpurt import dtypes, symbols
from gpurt.backends.protocol import Target
from gpurt.families.structs import Divisor
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.libraries.cudnn_graph import Form
from gpurt.operands import Spec, staging
from gpurt.ops.attention.cudnn_graphs import Layouts
from gpurt.ops.attention.problem import AttentionOperands, AttentionProblem, as_tuple
from gpurt.ops.attention.structs import Heads, Lengths
from gpurt.runtime import Queue, View, copies, elementwise, launch, views
from gpurt.runtime.arrays.copy_kernels import CopyArguments
from gpurt.runtime.core.queue import NUMBERS

_KEY_TILE = 128  # Unless it has lengths, its backward pass can overflow on the keys, or the queries, that pad a tile.
_COPY_THREADS, _COPY_ROWS = 256, 32  # as in the kernel
_INPUTS, _OF_KEYS = ("q", "k", "v", "dout", "output", "stats"), ("k", "v", "dk", "dv")
_LENGTHS = {"q": "q_lengths", "k": "kv_lengths"}  # Each is clipped as that input is copied.


class _CopyRowsArguments(NamedTuple):
    to: Heads
    source: Heads
    stats: Heads
    lengths: Lengths
    other_lengths: Lengths
    clipped: View | None
    filler: float
    features: int
    tiles: Divisor
    heads: Divisor


_COPY_ROWS_KERNEL = Variant("attention/copy_masked_rows.cu", "copy_masked_rows", _CopyRowsArguments)
_TO_BIAS = Variant("attention/to_bias.cu", "to_bias", CopyArguments)


def variants(target: Target) -> list[Variant]:
    found = [each.also(type=dtypes.BFLOAT16) for each in (_COPY_ROWS_KERNEL, elementwise.specialise(_TO_BIAS, 8))]
    return found if target.async_copies and target.matrix_types else []


@contextlib.contextmanager
def staged(
    problem: AttentionProblem, operands: AttentionOperands, out: View | tuple[View, ...], stream: Queue
) -> Iterator[tuple[Layouts, dict[str, View]]]:
    """Yield what shapes the graph, and every array that it names. Afterwards, complete the results in ``out``."""
    symbols.pin((problem.q, problem.k, problem.v))  # A plan has one shape, so a script need not compute with sizes.
    batch, heads, queries, keys = problem.scores_shape
    lengths = Lengths.of(operands.q_lengths, queries, stream), Lengths.of(operands.kv_lengths, keys, stream)
    names = ("dq", "dk", "dv") if problem.is_backward else ("output", "stats")
    inputs = {name: _four_axes(array) for name in _INPUTS if (array := getattr(operands, name))}
    results = dict(zip(names, map(_four_axes, as_tuple(out)), strict=False))
    arrays, may_be_empty = inputs | results, bool(problem.has_lengths or problem.mask)

    def copy_rows(name: str, to: View, source: View, stats: View | None, filler: float, clipped: View | None) -> None:
        """Rows past a length, and those that ``stats`` shows to be empty, get ``filler``."""
        tiles, ends = ceil_div(to.shape[2], _COPY_ROWS), lengths[:: -1 if name in _OF_KEYS else 1]
        sizes = to.shape[3], Divisor.of(tiles), Divisor.of(to.shape[1])
        given = _CopyRowsArguments._make((*map(Heads.of, (to, source, stats)), *ends, clipped, filler, *sizes))
        launch(stream, _COPY_ROWS_KERNEL.also(type=to.dtype), batch * to.shape[1] * tiles, _COPY_THREADS, given)

    needs_filler = {name for name in inputs if problem.has_lengths or (name == "stats" and may_be_empty)}
    copied = sorted(name for name, array in arrays.items() if name in needs_filler or not _suits(name, Spec.of(array)))
    arrays |= {name: views.new(stream, arrays[name].shape, arrays[name].dtype) for name in copied}
    own = {"delta": 1, "dq_sums": problem.q.shape[3]} if problem.is_backward else {"stats": 1}
    for name in sorted(own.keys() - arrays.keys()):
        arrays[name] = views.new(stream, (batch, heads, queries, own[name]), dtypes.FLOAT32)
    if problem.has_lengths:
        arrays |= {name: views.new(stream, (batch,), dtypes.INT32, purpose=NUMBERS) for name in _LENGTHS.values()}
    for name in filter(inputs.__contains__, copied):
        stats, filler = (inputs[name], math.inf) if name == "stats" else (None, 0)
        copy_rows(name, arrays[name], inputs[name], stats, filler, arrays.get(_LENGTHS.get(name, "")))
    if problem.is_backward and not problem.has_lengths and (keys % _KEY_TILE or queries == 1):
        for name, longest in zip(_LENGTHS.values(), (queries, keys), strict=True):
            arrays[name] = staging.kernel_integers(stream, (longest,) * batch)

    copied += ["mask"] * bool(problem.mask and mask_copy_bytes(problem, problem.mask))
    note = f"copied to suit it: {', '.join(copied)}"
    if copied:
        stream.note(note)
    if operands.mask:
        arrays["mask"] = _bias(problem, operands.mask, note, stream)
    if operands.seed is not None:
        arrays["seed"], arrays["offset"] = _seed_and_offset(operands.seed, stream)

    forms = tuple([(name, _as_form(Spec.of(_four_axes(array)))) for name, array in arrays.items()])
    yield Layouts.of(forms, problem.settings, queries + keys), arrays

    for name, result in results.items():
        if name in copied or (may_be_empty if name == "output" else problem.has_lengths):
            stats = arrays["stats"] if name == "output" else None
            copy_rows(name, result, arrays[name], stats, -math.inf if name == "stats" else 0, None)


def mask_copy_bytes(problem: AttentionProblem, mask: Spec) -> int:
    """The size of cuDNN's copy of a boolean or float16 mask, or 0 if it can read the mask in place."""
    spec = _spread(problem, mask)
    return 0 if spec.dtype is not dtypes.BOOL and _suits("mask", spec) else 2 * math.prod(spec.shape)


def _four_axes(array: View) -> View:
    return array.strided((*array.shape, 1, 1, 1)[:4], (*array.strides, 0, 0, 0)[:4])


def _as_form(spec: Spec) -> Form:
    """An axis of one element gets its dense stride, so that like arrays share a plan."""
    dense = Form.dense(spec.shape, spec.dtype)
    axes = zip(spec.shape, spec.strides, dense.strides, strict=True)
    strides = [stride // spec.dtype.itemsize if extent > 1 else usual for extent, stride, usual in axes]
    return dense._replace(strides=tuple(strides))


def _suits(name: str, spec: Spec) -> bool:
    if name == "stats":
        return spec.misalignment == 0 and _as_form(spec) == Form.dense(spec.shape, spec.dtype)
    return spec.is_chunked(3) and not spec.is_broadcast()


def _spread(problem: AttentionProblem, mask: Spec) -> Spec:
    """The mask over all the queries and keys, since cuDNN broadcasts only the batch and the heads."""
    shape, strides = (1,) * (4 - len(mask.shape)) + mask.shape, (0,) * (4 - len(mask.shape)) + mask.strides
    outer = tuple([extent if stride else 1 for extent, stride in zip(shape[:2], strides, strict=False)])
    inner = tuple([stride if extent > 1 else 0 for extent, stride in zip(shape[2:], strides[2:], strict=True)])
    return mask._replace(shape=(*outer, *problem.scores_shape[2:]), strides=(*strides[:2], *inner))


def _bias(problem: AttentionProblem, mask: View, note: str, stream: Queue) -> View:
    """The mask as numbers to add."""
    spread = mask.strided(*_spread(problem, Spec.of(mask))[:2])
    if not mask_copy_bytes(problem, Spec.of(mask)):
        return spread
    if mask.dtype is not dtypes.BOOL:
        return staging.copied_in(stream, spread, views.new(stream, spread.shape, mask.dtype), note)
    bias = views.new(stream, spread.shape, problem.dtype)
    elementwise.launch(stream, _TO_BIAS.also(type=bias.dtype), [bias, spread])
    return bias


def _seed_and_offset(seed: View | int, stream: Queue) -> tuple[View, View]:
    """Dropout's seed and offset on the device. They are two words apart, since each must be aligned."""
    words = copies.from_numbers((0 if isinstance(seed, View) else seed, 0, 0), dtypes.BY_NAME["uint64"], stream)
    words = words.reinterpret(dtypes.INT64)
    if isinstance(seed, View):
        copies.copy(words[:1], seed.reshape(1), stream)
    return words[:1], words[2:]
