"""Turns any matmul into one that an engine accepts, with the conversions before it and the epilogue after.

Engines differ in what they take, and say so only when asked. So recipes are tried in dry runs, from the fastest to
the most modest, and the first whose product the engine accepts is run.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from gpurt import dtypes, symbols
from gpurt.dispatch.dry_runs import DryRun
from gpurt.layout import Ints, round_up
from gpurt.libraries.gemm import Arguments, Gemm, Layout, accumulator_type
from gpurt.operands import BLOCK, CHUNK_BYTES, Factor, ScaledView, rescaling, staging
from gpurt.ops.matmul import batches, epilogue, scales
from gpurt.ops.matmul.batches import Result
from gpurt.ops.matmul.problem import MatmulOperands, MatmulProblem
from gpurt.ops.quantize.portable import quantize_into
from gpurt.runtime import Queue, View, copies, views

Out: TypeAlias = View | ScaledView
_Scales: TypeAlias = tuple[View | None, View | None]
Multiply: TypeAlias = Callable[[Gemm, Arguments[View], Queue], bool]  # see Engine.multiply

# From here on an aligned copy costs less than missing the matrix unit does.
WORTH_ALIGNING_SIDE, WORTH_ALIGNING_VOLUME = 32, 1 << 27


class Recipe(NamedTuple):
    native: bool  # fp8 reaches the engine as it is
    fused: bool  # the engine does everything after the product too
    aligned: bool  # addresses and strides are multiples of 16 bytes
    multiple: int  # n and k are padded to this
    writes_fp8: bool = False


class _Declined(Exception):  # noqa: N818
    """The engine cannot follow this recipe."""


def _recipes(problem: MatmulProblem) -> Iterator[Recipe]:
    a, b, k, multiple = problem.a, problem.b, problem.a.shape[-1], 1
    if (problem.dtype.itemsize == 2 or problem.tf32) and math.prod(problem.shape) * k >= WORTH_ALIGNING_VOLUME:
        side = symbols.minimum(k, math.prod(a.shape[:-1]), math.prod(b.shape) // (k or 1))
        multiple = CHUNK_BYTES // problem.dtype.itemsize if side >= WORTH_ALIGNING_SIDE else 1
    fusions = (True, False) if problem.alpha else (False,)  # Given alpha = 0, a library would overlook a NaN.
    if {a.data.dtype, b.data.dtype} <= dtypes.FP8.keys():
        if problem.out_scale and problem.alpha and not (problem.activation or problem.bias or problem.c):
            yield Recipe(native=True, fused=True, aligned=True, multiple=CHUNK_BYTES, writes_fp8=True)
        yield from (Recipe(True, fused, True, CHUNK_BYTES) for fused in fusions)
    for fused, aligned in itertools.product(fusions, (False, True) if multiple == 1 else (True,)):
        yield Recipe(False, fused, aligned, multiple)


class Execution:
    """Enqueues one matmul by one recipe. It raises _Declined unless that has passed a dry run."""

    def __init__(self, problem: MatmulProblem, recipe: Recipe, multiply: Multiply, stream: Queue) -> None:
        self._problem, self.recipe, self._multiply, self._stream = problem, recipe, multiply, stream
        self._alpha = problem.alpha
        self.gemm: Gemm | None = None  # the last product that the engine was given
        self._divisor: View | None = None  # the result's scale, if the engine applies it

    def run(self, operands: MatmulOperands, out: Out) -> None:
        stream, given = self._stream, operands.out_scale
        if isinstance(out, View):
            self._compute(operands, out)
        elif not self.recipe.writes_fp8 or given is None:
            self._compute(operands, values := views.new(stream, out.data.shape, dtypes.FLOAT32))
            quantize_into(out, values, given, stream)
            stream.note("the result is quantized from float32")
        else:
            self._divisor = given if isinstance(given, View) and given.dtype is dtypes.FLOAT32 else out.scale
            if not isinstance(given, View):
                copies.assign_number(out.scale, given, stream)
            elif self._divisor is not given:
                copies.copy(out.scale, given, stream)
            self._compute(operands, out.data)
            if self._divisor.address != out.scale.address:
                copies.copy(out.scale, self._divisor, stream)

    def _compute(self, operands: MatmulOperands, out: View) -> None:
        if not out.size:
            return
        a = rescaling.readable("a", operands.a, self._problem.dtype, self._stream)
        b = rescaling.readable("b", operands.b, self._problem.dtype, self._stream)
        result = Result(out, operands.c, operands.bias).map(lambda array: array.broadcast(out.shape))
        # From here on both factors are indexed [..., row, k].
        if b.data.ndim == 1:
            b, result = b.with_first_axis(), result.map(lambda array: array[..., None])
        else:
            b = b.mT
        if a.data.ndim == 1:
            a, result = a.with_first_axis(), result.map(lambda array: array[..., None, :])
        if not a.data.shape[-1]:
            if self.recipe.writes_fp8:
                raise _Declined
            zero = views.clear(views.new(self._stream, (), accumulator_type(self._problem.dtype)), self._stream)
            epilogue.apply(self._problem, result, zero, [None, None], self._alpha, self._stream)
            return
        if self.recipe.native:
            a, b = self._native("a", a), self._native("b", b)
        elif a.varies_along(-1) or b.varies_along(-1):
            a, b = scales.with_scales_applied(self._stream, a, b, self._problem.dtype)
        a, b, result = batches.folded(a, b, result)
        if a.varies_along(-1) or b.varies_along(-1):  # The libraries have no batches of scales.
            parts = batches.one_by_one(a, b, result)
        elif self.recipe.fused and self.recipe.multiple > 1 and batches.gains_by_staggering(a, b, result):
            parts = batches.staggered(self._stream, a, b, result)
        else:
            parts = iter([(a, b, result)])
        for part in parts:
            self._product(*part)

    def _native(self, name: str, factor: Factor) -> Factor:
        native = self._problem.device.info.fp8_types
        if factor.data.dtype is dtypes.E4M3FN and dtypes.E4M3FNUZ.name in native and abs(self._alpha) < 1e38:
            self._alpha *= 2
            factor = scales.halved_to_fnuz(self._stream, name, factor)
        if factor.data.dtype.name not in native or (factor.varies_along(-1) and factor.extents[-1] % BLOCK):
            raise _Declined
        return factor

    def _product(self, a: Factor, b: Factor, result: Result) -> None:
        recipe, stream = self.recipe, self._stream
        *batch, m, n = result.out.shape
        k = a.data.shape[-1]
        blocked = a.varies_along(-1) or b.varies_along(-1)
        dtype = max(self._problem.dtype, a.data.dtype, b.data.dtype, key=lambda each: each.itemsize)
        if blocked:
            m = round_up(m, scales.SCALE_CHUNK)
        elif recipe.multiple > 1 and not recipe.native and not batches.is_row_major(a.data):
            m = round_up(m, recipe.multiple)
        if recipe.multiple > 1:
            n, k = round_up(n, recipe.multiple), round_up(k, recipe.multiple)

        def arrange(name: str, data: View, rows: int) -> View:
            wanted, order = (data.dtype, True) if recipe.native else (dtype, None)  # fp8 must be k-major.
            return batches.arrange(stream, name, data, (*batch, rows, k), wanted, recipe.aligned, order)

        left, right = arrange("a", a.data, m), arrange("b", b.data, n)
        shape = (*batch, m, n)
        out_type = result.out.dtype if recipe.fused else accumulator_type(dtype)
        reusable = recipe.fused or result.c is None  # out may be c, which the epilogue must still read.
        direct = reusable and batches.in_place(result.out, shape, out_type, recipe.aligned, True) is not None
        whole = result.out if direct else staging.padded(stream, shape, out_type)
        d = batches.flattened(whole, tuple(batch))
        assert d is not None
        orders = (True, False) if recipe.native else (None, None)
        layouts = _layout(left, orders[0]), _layout(right.mT, orders[1]), _layout(d, True)
        gemm = Gemm(d.shape[0], m, n, k, *layouts, tf32=self._problem.tf32 and "tf32" in d.device.info.matrix_types)

        scaling: _Scales = None, None
        if recipe.native and (recipe.fused or blocked):
            gemm, scaling = self._with_scales(gemm, a, b)
            a, b = Factor(a.data), Factor(b.data)
        if not recipe.fused:
            self._launch(gemm, Arguments(1, 0, d, left, right, None, None, *scaling))
            acc = whole.strided(result.out.shape, whole.strides)
            rows, columns = scales.by_row(stream, a), scales.by_row(stream, b)
            epilogue.apply(self._problem, result, acc, [rows, columns and columns.mT], self._alpha, stream)
            return
        gemm, c, bias = self._with_fused_epilogue(gemm, result, shape)
        inverse = self._on_device(1, None, None, self._divisor)
        scalars = self._on_device(self._alpha, a.scales, b.scales)
        gemm = gemm._replace(scales_result=inverse is not None, scalars_on_device=scalars is not None)
        given = Arguments(self._alpha, self._problem.beta, d, left, right, c, bias, *scaling, inverse, scalars)
        note = "the result is copied from an aligned one"
        with staging.copied_out(stream, result.out, None if direct else whole, note):
            self._launch(gemm, given)

    def _with_scales(self, gemm: Gemm, a: Factor, b: Factor) -> tuple[Gemm, _Scales]:
        if all(each.scales is None or each.scales.size == 1 for each in (a, b)):
            given = scales.aligned(self._stream, a.scales), scales.aligned(self._stream, b.scales)
            return gemm._replace(scaling=tuple(None if each is None else "tensor" for each in given)), given
        if a.data.ndim > 2 or b.data.ndim > 2:
            raise _Declined
        modes = "row", "row"
        if a.varies_along(-1) or b.varies_along(-1):
            is_square = b.varies_along(-1) and (not b.varies_along(-2) or b.extents[-2] % BLOCK == 0)
            modes = "1x128", "128x128" if is_square else "1x128"
        left = scales.for_library(self._stream, "a", a, modes[0], gemm.m)
        return gemm._replace(scaling=modes), (left, scales.for_library(self._stream, "b", b, modes[1], gemm.n))

    def _with_fused_epilogue(self, gemm: Gemm, result: Result, shape: Ints) -> tuple[Gemm, View | None, View | None]:
        """A library takes c and bias only in the result's type, and its gelu is good to 16 bits only."""
        (out, c, bias), activation = result, self._problem.activation
        if any(array is not None and array.dtype is not out.dtype for array in (c, bias)):
            raise _Declined
        if (activation == "gelu" and out.itemsize != 2) or ((activation or bias is not None) and out.itemsize > 4):
            raise _Declined
        if c is not None:
            c = batches.arrange(self._stream, "c", c, shape, out.dtype, self.recipe.aligned, row_major=True)
            gemm = gemm._replace(c=_layout(c, True))
        if bias is not None:
            varies = any(stride and size > 1 for size, stride in zip(bias.shape[:-1], bias.strides, strict=False))
            if varies or (self.recipe.native and out.itemsize == 4):
                raise _Declined
            row = bias[(0,) * (bias.ndim - 1)][None]
            bias = batches.arrange(self._stream, "bias", row, (1, gemm.n), out.dtype, aligned=True, row_major=True)
            gemm = gemm._replace(bias=out.dtype)
        return gemm._replace(activation=activation), c, bias

    def _on_device(self, number: complex, a: View | None, b: View | None, divisor: View | None = None) -> View | None:
        """number * a * b / divisor and then beta, for scales that the engine cannot take. None if there are none."""
        if any(each and each.size > 1 for each in (a, b, divisor)):
            raise _Declined
        return epilogue.scalars(number, self._problem.beta, a, b, divisor, self._stream) if a or b or divisor else None

    def _launch(self, gemm: Gemm, given: Arguments[View]) -> None:
        if not self._multiply(gemm, given, self._stream):
            raise _Declined
        self.gemm = gemm


def find(problem: MatmulProblem, multiply: Multiply, operands: MatmulOperands, out: Out) -> Execution | None:
    """The dry run of the first recipe that works."""
    for recipe in _recipes(problem):
        with contextlib.suppress(_Declined):
            (dry := Execution(problem, recipe, multiply, DryRun(problem.device))).run(operands, out)
            return dry
    return None


def _layout(matrices: View, row_major: bool | None) -> Layout:
    found = batches.layout_of(matrices, row_major)
    assert found
    return found
