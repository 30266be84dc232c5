"""Turns any matmul into one that an engine accepts, with the conversions before it and the rest after.

Engines differ in what they take, and say so only when asked. So recipes are tried from the fastest to the
most modest, and the first whose product the engine accepts becomes the plan's script.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpurt import dtypes
from gpurt.layout import Ints, round_up
from gpurt.libraries.gemm import Gemm, Layout, sum_type
from gpurt.ops.factors import Factor
from gpurt.ops.matmul import cuts, scales, stacks, steps
from gpurt.ops.matmul.cuts import Result
from gpurt.ops.matmul.problem import MatmulProblem
from gpurt.ops.matmul.steps import Method
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.quantize import portable as quantization
from gpurt.ops.scaled import Scaled
from gpurt.ops.script import Script
from gpurt.ops.specs import Spec
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array

# From here on an aligned copy costs less than missing the matrix unit does.
WORTH_ALIGNING_SIDE, WORTH_ALIGNING_VOLUME = 32, 1 << 27


class Recipe(NamedTuple):
    native: bool  # fp8 reaches the engine as it is
    fused: bool  # the engine does everything after the product too
    aligned: bool  # addresses and strides are multiples of 16 bytes
    multiple: int  # n and k are padded to this
    writes_fp8: bool = False


class _Declined(Exception):  # noqa: N818
    """This recipe does not work."""


def stage(problem: MatmulProblem, out: Spec, choose: Callable[[Gemm], Method | None]) -> Staging | None:
    for recipe in _recipes(problem):
        try:
            return Staging(problem, out, recipe, choose)
        except _Declined:
            continue
    return None


def _recipes(problem: MatmulProblem) -> Iterator[Recipe]:
    a, b, k = problem.a.data, problem.b.data, problem.a.data.shape[-1]
    sides = k, math.prod(a.shape[:-1]), math.prod(b.shape) // max(k, 1)
    large = min(sides) >= WORTH_ALIGNING_SIDE and math.prod(problem.shape) * k >= WORTH_ALIGNING_VOLUME
    fusions = (True, False) if problem.alpha else (False,)  # given alpha = 0, a library would overlook a NaN
    multiple = CHUNK_BYTES // problem.dtype.itemsize if large and (problem.dtype.itemsize == 2 or problem.tf32) else 1
    if {a.dtype, b.dtype} <= dtypes.FP8.keys():
        if problem.out_scale and problem.alpha and not (problem.activation or problem.bias or problem.c):
            yield Recipe(native=True, fused=True, aligned=True, multiple=CHUNK_BYTES, writes_fp8=True)
        yield from (Recipe(True, fused, True, CHUNK_BYTES) for fused in fusions)
    for fused, aligned in itertools.product(fusions, (False, True) if multiple == 1 else (True,)):
        yield Recipe(False, fused, aligned, multiple)


class Staging:
    """A script whose inputs are the operands' arrays and then the result's, and the product at its heart."""

    def __init__(
        self, problem: MatmulProblem, out: Spec, recipe: Recipe, choose: Callable[[Gemm], Method | None]
    ) -> None:
        self._problem, self._recipe, self._choose, self._alpha = problem, recipe, choose, problem.alpha
        self.script = script = Script(problem.device)
        self.gemm: Gemm | None = None
        self.method: Method | None = None
        operands = problem.operands(script.placeholder)
        target, out_scale = script.placeholder(out), script.placeholder(Spec.dense((), dtypes.FLOAT32))
        is_fp8 = out.dtype in dtypes.FP8
        results = [target, out_scale] if is_fp8 else [target]
        script.take([*operands.arrays().values(), *results])

        self._divisor = operands.out_scale if recipe.writes_fp8 else None
        values = script.scratch(out.shape, dtypes.FLOAT32) if is_fp8 and not recipe.writes_fp8 else target
        if values.size:
            result = Result(values, operands.c, operands.bias).map(lambda array: array._broadcast(out.shape))
            self._compute(operands.a, operands.b, result)
        if values is not target:
            quantization.stage(script, Scaled(target, out_scale), values, operands.out_scale)
            script.notes["the result is quantized from float32"] = None
        elif is_fp8:
            script.do(copies.copy, out_scale, operands.out_scale)

    def _compute(self, a: Factor, b: Factor, result: Result) -> None:
        """From here on both factors are indexed [..., row, k]."""
        if b.data.ndim == 1:
            b, result = b.with_first_axis(), result.map(lambda array: array[..., None])
        else:
            b = b.mT
        if a.data.ndim == 1:
            a, result = a.with_first_axis(), result.map(lambda array: array[..., None, :])
        if not a.data.shape[-1]:
            if self._recipe.writes_fp8:
                raise _Declined
            zero = self.script.scratch((), sum_type(self._problem.dtype), zeroed=True)
            self._finish(result, zero, None, None)
            return
        if self._recipe.native:
            a, b = self._native("a", a), self._native("b", b)
        elif a.varies_along(-1) or b.varies_along(-1):
            a, b = scales.absorbed(self.script, a, b, self._problem.dtype)
        a, b, result = cuts.folded(a, b, result)
        if a.varies_along(-1) or b.varies_along(-1):  # the libraries have no batches of scales
            parts = cuts.one_by_one(a, b, result)
        elif self._recipe.fused and self._recipe.multiple > 1 and cuts.gains_by_staggering(a, b, result):
            parts = cuts.staggered(self.script, a, b, result)
        else:
            parts = iter([(a, b, result)])
        for part in parts:
            self._multiply(*part)

    def _native(self, name: str, factor: Factor) -> Factor:
        native = self._problem.device.info.fp8_types
        if factor.data._type is dtypes.E4M3FN and dtypes.E4M3FNUZ.name in native and abs(self._alpha) < 1e38:
            self._alpha *= 2
            factor = scales.halved_to_fnuz(self.script, name, factor)
        if factor.data._type.name not in native or not scales.follows_blocks(factor):
            raise _Declined
        return factor

    def _multiply(self, a: Factor, b: Factor, result: Result) -> None:
        recipe, script = self._recipe, self.script
        *batch, m, n = result.out.shape
        k = a.data.shape[-1]
        blocked = a.varies_along(-1) or b.varies_along(-1)
        dtype = max(self._problem.dtype, a.data._type, key=lambda each: each.itemsize)
        if blocked:
            m = round_up(m, scales.SCALE_CHUNK)
        elif not recipe.native and not stacks.is_row_major(a.data):
            m = round_up(m, recipe.multiple)
        n, k = round_up(n, recipe.multiple), round_up(k, recipe.multiple)

        def arrange(name: str, data: Array, rows: int) -> Array:
            wanted, order = (data._type, True) if recipe.native else (dtype, None)  # fp8 must be contiguous along k
            return stacks.arrange(script, name, data, (*batch, rows, k), wanted, recipe.aligned, order)

        left, right = arrange("a", a.data, m), arrange("b", b.data, n)
        shape = (*batch, m, n)
        out_type = result.out._type if recipe.fused else sum_type(dtype)
        reusable = recipe.fused or result.c is None  # out may be c, which the last step must still read
        direct = reusable and stacks.in_place(result.out, shape, out_type, recipe.aligned, True) is not None
        whole = result.out if direct else stacks.padded(script, shape, out_type)
        sums = whole[..., : result.out.shape[-2], : result.out.shape[-1]]
        d = stacks.stacked(whole, tuple(batch))
        assert d is not None
        orders = (True, False) if recipe.native else (None, None)
        layouts = _layout(left, orders[0]), _layout(right.mT, orders[1]), _layout(d, True)
        gemm = Gemm(len(d), m, n, k, *layouts, tf32=self._problem.tf32 and "tf32" in d.device.info.matrix_types)

        scaling: list[Array | None] = [None, None]
        if recipe.native and (recipe.fused or blocked):
            gemm, scaling = self._with_scales(gemm, a, b)
            a, b = Factor(a.data), Factor(b.data)
        if not recipe.fused:
            self._launch(gemm, 1, 0, d, left, right, None, None, *scaling)
            self._finish(result, sums, scales.by_row(script, a), scales.by_row(script, b))
            return
        gemm, c, bias = self._with_epilogue(gemm, result, shape)
        inverse = self._on_device(1, None, None, self._divisor)
        scalars = self._on_device(self._alpha, a.scales, b.scales)
        gemm = gemm._replace(scales_result=inverse is not None, scalars_on_device=scalars is not None)
        self._launch(gemm, self._alpha, self._problem.beta, d, left, right, c, bias, *scaling, inverse, scalars)
        if not direct:
            script.do(copies.copy, result.out, sums, note="the result is copied from an aligned one")

    def _with_scales(self, gemm: Gemm, a: Factor, b: Factor) -> tuple[Gemm, list[Array | None]]:
        if all(each.scales is None or each.scales.size == 1 for each in (a, b)):
            given = [scales.aligned(self.script, each.scales) for each in (a, b)]
            return gemm._replace(scaling=tuple(None if each is None else "tensor" for each in given)), given
        if a.data.ndim > 2 or b.data.ndim > 2:
            raise _Declined
        modes = "row", "row"
        if a.varies_along(-1) or b.varies_along(-1):
            modes = "1x128", "128x128" if scales.has_square_blocks(b) else "1x128"
        factors = zip("ab", (a, b), modes, (gemm.m, gemm.n), strict=True)
        return gemm._replace(scaling=modes), [scales.for_library(self.script, *each) for each in factors]

    def _with_epilogue(self, gemm: Gemm, result: Result, shape: Ints) -> tuple[Gemm, Array | None, Array | None]:
        """A library takes c and bias only in the result's type, and its gelu is good to 16 bits only."""
        (out, c, bias), activation = result, self._problem.activation
        if any(array is not None and array._type is not out._type for array in (c, bias)):
            raise _Declined
        if (activation == "gelu" and out.itemsize != 2) or ((activation or bias is not None) and out.itemsize > 4):
            raise _Declined
        if c is not None:
            c = stacks.arrange(self.script, "c", c, shape, out._type, self._recipe.aligned, row_major=True)
            gemm = gemm._replace(c=_layout(c, True))
        if bias is not None:
            varies = any(size > 1 and stride for size, stride in zip(bias.shape[:-1], bias.strides, strict=False))
            if varies or (self._recipe.native and out.itemsize == 4):
                raise _Declined
            row = bias[(0,) * (bias.ndim - 1)][None]
            bias = stacks.arrange(self.script, "bias", row, (1, gemm.n), out._type, aligned=True, row_major=True)
            gemm = gemm._replace(bias=out._type)
        return gemm._replace(activation=activation), c, bias

    def _on_device(
        self, number: complex, a: Array | None, b: Array | None, divisor: Array | None = None
    ) -> Array | None:
        """number * a * b / divisor and then beta, for scales that the engine cannot take. None if there are none."""
        given = [each for each in (a, b, divisor) if each is not None]
        if any(each.size > 1 for each in given):
            raise _Declined
        if not given:
            return None
        scalars = self.script.scratch((8,), dtypes.FLOAT32)
        self.script.do(functools.partial(steps.scalars, number, self._problem.beta), scalars, a, b, divisor)
        return scalars

    def _launch(self, gemm: Gemm, alpha: complex, beta: complex, *arrays: Array | None) -> None:
        if not (method := self._choose(gemm)):
            raise _Declined
        self.gemm, self.method = gemm, method
        self.script.do(functools.partial(steps.multiply, method, alpha, beta), *arrays)

    def _finish(self, result: Result, sums: Array, a: Array | None, b: Array | None) -> None:
        step = functools.partial(steps.finish, self._problem.activation, self._alpha, self._problem.beta)
        note = "a second kernel finishes the result"
        self.script.do(step, result.out, sums, a, None if b is None else b.mT, result.c, result.bias, note=note)


def _layout(stack: Array, row_major: bool | None) -> Layout:
    found = stacks.layout_of(stack, row_major)
    assert found
    return found
