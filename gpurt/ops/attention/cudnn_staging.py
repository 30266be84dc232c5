"""Puts attention's operands in the form that cuDNN needs, and makes good what it leaves undefined.

cuDNN multiplies the rows past a length by zero, so a NaN there would spread. It need not write the results' rows there.
Nor can its backward pass subtract the stat of a row that attends to nothing, which is minus infinity.
It has no engine that leaves the stats out.
"""

from __future__ import annotations

import math

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import Ints
from gpurt.libraries.cudnn_graph import Form
from gpurt.ops import matrices
from gpurt.ops.attention import passes
from gpurt.ops.attention.cudnn_graphs import Layouts
from gpurt.ops.attention.problem import AttentionOperands, AttentionProblem
from gpurt.ops.specs import Spec
from gpurt.runtime import arrays, copies, elementwise
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

_KEY_TILE = 128  # Unless it has lengths, its backward pass can overflow on the keys, or the queries, that pad a tile.
_OF_KEYS = ("k", "v", "dk", "dv")
_INPUTS = ("q", "k", "v", "dout", "output", "stats")
_LENGTHS = {"q": "q_lengths", "k": "kv_lengths"}  # each is clipped as that input is copied


def default_variants() -> list[Variant]:
    tidy, to_bias = (passes.variant(kernel, dtypes.BFLOAT16) for kernel in ("tidy", "to_bias"))
    return [tidy, elementwise.specialise(to_bias, 8)]


def _scratch(shape: Ints, dtype: DType, stream: Stream) -> Array:
    return arrays.new(stream, shape, dtype, purpose="scratch")


def _four_axes(array: Array) -> Array:
    return array[..., None] if array.ndim == 3 else array


def _as_form(spec: Spec) -> Form:
    """An axis of one element gets its dense stride, so that like arrays share a plan."""
    dense = Form.dense(spec.shape, spec.dtype)
    axes = zip(spec.shape, spec.strides, dense.strides, strict=True)
    strides = [stride // spec.dtype.itemsize if extent > 1 else usual for extent, stride, usual in axes]
    return dense._replace(strides=tuple(strides))


def _suits(spec: Spec) -> bool:
    return matrices.is_chunked(spec, 3) and not matrices.repeats(spec)


def _is_dense(spec: Spec) -> bool:
    return spec.misalignment == 0 and _as_form(spec) == Form.dense(spec.shape, spec.dtype)


def _suits_as(name: str, spec: Spec) -> bool:
    return _is_dense(spec) if name == "stats" else _suits(spec)


def _mask_spec(problem: AttentionProblem, mask: Spec) -> Spec:
    """cuDNN broadcasts only the batch and the heads."""
    shape, strides = (1,) * (4 - len(mask.shape)) + mask.shape, (0,) * (4 - len(mask.shape)) + mask.strides
    outer = tuple([extent if stride else 1 for extent, stride in zip(shape[:2], strides, strict=False)])
    inner = tuple([stride if extent > 1 else 0 for extent, stride in zip(shape[2:], strides[2:], strict=True)])
    return mask._replace(shape=(*outer, *problem.scores_shape[2:]), strides=(*strides[:2], *inner))


def mask_bytes(problem: AttentionProblem) -> int:
    """Of the copy, if there is one."""
    if not problem.mask:
        return 0
    spec = _mask_spec(problem, problem.mask)
    return 0 if spec.dtype is not dtypes.BOOL and _suits(spec) else math.prod(spec.shape) * _mask_type(problem).itemsize


def _mask_type(problem: AttentionProblem) -> DType:
    return problem.mask.dtype if problem.mask and problem.mask.dtype is not dtypes.BOOL else problem.dtype


class Staging:
    """``results`` are the layouts of the op's own, by cuDNN's names for them."""

    def __init__(self, problem: AttentionProblem, results: dict[str, Spec]) -> None:
        self._problem, settings = problem, problem.settings
        left, right = settings.band
        queries, keys = problem.scores_shape[2:]
        left, right = (None if side is None or side >= queries + keys else side for side in (left, right))
        self._pads = problem.is_backward and (keys % _KEY_TILE > 0 or queries == 1) and not problem.has_lengths
        self._may_be_empty = bool(problem.has_lengths or problem.mask)

        given = {"q": problem.q, "k": problem.k, "v": problem.v, "dout": problem.dout, "output": problem.result}
        specs = {name: spec for name, spec in (given | {"stats": problem.stats} | results).items() if spec}
        if stats := specs.get("stats"):
            specs["stats"] = stats._replace(shape=(*stats.shape, 1), strides=(*stats.strides, 4))
        self._copied = {name for name, spec in specs.items() if not _suits_as(name, spec)}
        if problem.has_lengths:
            self._copied |= specs.keys() - results.keys()
        if self._may_be_empty and problem.is_backward:
            self._copied.add("stats")
        self._own = {"stats": Form.dense((*problem.q.shape[:3], 1))} if "stats" not in specs else {}
        if problem.is_backward:
            self._own = {"delta": Form.dense((*problem.q.shape[:3], 1)), "dq_sums": Form.dense(problem.q.shape)}

        forms = {
            name: Form.dense(spec.shape, spec.dtype) if name in self._copied else _as_form(spec)
            for name, spec in specs.items()
        }
        if problem.mask:
            mask = _mask_spec(problem, problem.mask)
            forms["mask"] = Form.dense(mask.shape, _mask_type(problem)) if mask_bytes(problem) else _as_form(mask)
        self.layouts = Layouts(
            tuple((forms | self._own).items()),
            problem.has_lengths or self._pads,
            left,
            right,
            settings.from_end,
            settings.dropout,
        )
        scratch = [*(forms[name] for name in self._copied), *self._own.values()]
        self.workspace_bytes = sum(math.prod(each.shape) * each.dtype.itemsize for each in scratch)
        self.copied = sorted(self._copied)
        if nbytes := mask_bytes(problem):
            self.workspace_bytes += nbytes
            self.copied.append("mask")

    def before(self, operands: AttentionOperands, results: dict[str, Array], stream: Stream) -> dict[str, Array]:
        """Every array that the graph names."""
        batch = len(operands.q)
        inputs = {name: _four_axes(array) for name in _INPUTS if (array := getattr(operands, name)) is not None}
        found = inputs | {name: _four_axes(array) for name, array in results.items()}
        found |= {name: _scratch(found[name].shape, found[name]._type, stream) for name in self._copied}
        found |= {name: _scratch(form.shape, form.dtype, stream) for name, form in self._own.items()}
        if self._problem.has_lengths:
            found |= {name: _scratch((batch,), dtypes.INT32, stream) for name in _LENGTHS.values()}
        for name in self._copied & inputs.keys():
            source, of_keys = inputs[name], name in _OF_KEYS
            clipped = found.get(_LENGTHS[name]) if name in _LENGTHS else None
            stats, filler = (source, math.inf) if name == "stats" else (None, 0)
            passes.tidy(found[name], source, operands, stream, of_keys, stats, filler, clipped)
        if self._pads:
            for name, longest in zip(_LENGTHS.values(), self._problem.scores_shape[2:], strict=True):
                found[name] = copies.from_small_host_array(np.full(batch, longest, np.int32), stream)
        if operands.mask is not None:
            found["mask"] = self._mask(operands.mask, stream)
        return found | self._seed(operands.seed, stream)

    def after(
        self, operands: AttentionOperands, results: dict[str, Array], found: dict[str, Array], stream: Stream
    ) -> None:
        for name, result in results.items():
            has_gaps = self._may_be_empty if name == "result" else self._problem.has_lengths
            if name in self._copied or has_gaps:
                stats = found.get("stats") if name == "result" else None
                filler = -math.inf if name == "stats" else 0
                passes.tidy(_four_axes(result), found[name], operands, stream, name in _OF_KEYS, stats, filler)

    def _mask(self, mask: Array, stream: Stream) -> Array:
        spec = _mask_spec(self._problem, Spec.of(mask))
        view = mask._view(spec.shape, spec.strides)
        if not mask_bytes(self._problem):
            return view
        copy = _scratch(spec.shape, _mask_type(self._problem), stream)
        if mask._type is dtypes.BOOL:
            elementwise.launch(passes.variant("to_bias", copy._type), [copy, view], stream)
        else:
            copies.copy(copy, view, stream)
        return copy

    @staticmethod
    def _seed(seed: Array | int | None, stream: Stream) -> dict[str, Array]:
        """Each must be aligned."""
        if seed is None:
            return {}
        known = np.array([0 if isinstance(seed, Array) else seed, 0, 0], np.uint64)
        words = copies.from_small_host_array(known.view(np.int64), stream)
        if isinstance(seed, Array):
            copies.copy(words[:1], seed.reshape(1), stream)
        return {"seed": words[:1], "offset": words[2:]}
