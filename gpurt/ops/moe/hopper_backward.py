"""A layer's backward pass on Hopper. Where they can, its products gather, and one goes on through the activation."""

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.families import hopper
from gpurt.families.hopper import Tiling
from gpurt.families.structs import Matrix, Scales
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.operands import Factor, Spec, staging
from gpurt.ops.moe import activations, gathering
from gpurt.ops.moe.gathering import Tokens
from gpurt.ops.moe.gradients import Backward, SlotRows
from gpurt.ops.ragged_dot import hopper as ragged, hopper_gradient
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem, is_transposed
from gpurt.ops.ragged_dot.sizes import GroupSizes
from gpurt.runtime import View, views

_DIFFERENTIATING = ragged.kernel_arguments(Tokens, rows=SlotRows)
_OUTER_PRODUCTS = hopper_gradient.GradientKernel("moe/hopper_gradient.cu", hopper_gradient.kernel_arguments(Tokens))


def _outer_products(shape: Tiling, dtype: DType, out_type: DType, gathers_lhs: bool) -> tuple[Variant, Tiling]:
    shape = shape._replace(cluster=1) if gathers_lhs else shape  # A cluster shares lhs, which only TMA can do.
    return _OUTER_PRODUCTS.variant(shape, dtype, out_type).also(gathers_lhs=gathers_lhs), shape


def _differentiating(unfused: ragged.TiledKernel) -> ragged.TiledKernel:
    shape = unfused.shape._replace(cluster=1, held=0)  # The epilogue needs the registers.
    return ragged.TiledKernel("moe/hopper_differentiate.cu", _DIFFERENTIATING, shape)


def default_variants() -> list[Variant]:
    bf16 = dtypes.BFLOAT16
    types, longer = (bf16, bf16, bf16, None), ragged.WIDE_KERNELS[:2]
    recomputing = [gathering.kernel(each).variant(*types, "k", False).also(activation="none") for each in longer]
    first = [_differentiating(each).variant(*types, "mn", False).also(activation="swiglu") for each in longer]
    others = [_outer_products(hopper_gradient.TALL, bf16, bf16, gathers_lhs)[0] for gathers_lhs in (False, True)]
    return [*recomputing, *first, *others]


class HopperBackward(Backward):
    PRODUCTS = "fused"  # There may be a product that only the portable ragged dot serves.

    def multiply_tokens(self, out: View, by_token: View, weights: Factor, bias: View | None = None) -> None:
        if not (product := self._gathering_product(out, by_token, weights, bias)):
            return super().multiply_tokens(out, by_token, weights, bias)
        runner = ragged.TiledRunner(product, gathering.kernel(ragged.candidates(product)[0]), activation="none")
        operands = RaggedOperands(Factor(by_token), weights, self.route.sizes, bias)
        return runner.launch(Tokens.of(by_token, self.route), operands, out, self.stream, Scales.of(weights))

    def sum_outer_products(self, out: View, by_slot: View, by_token: View) -> None:
        gathers_lhs = is_transposed(out)
        if not out.size or not gathering.can_gather(Spec.of(by_token)):
            return super().sum_outer_products(out, by_slot, by_token)
        out = out.mT if gathers_lhs else out
        variant, shape = _outer_products(
            hopper_gradient.tilings(out.shape[1])[0], by_token.dtype, out.dtype, gathers_lhs
        )
        operands = Tokens.of(by_token, self.route), hopper_gradient.in_windows(by_slot)
        sizes = GroupSizes.of(self.route.sizes, self.stream)
        return hopper_gradient.launch_tiles(variant, shape, operands, sizes, self.problem.pairs, out, self.stream)

    def differentiate(self, inputs: View, slot_weights: View, d_inputs: View) -> tuple[View, View]:
        problem, stream, w_down = self.problem, self.stream, self.operands.w_down.mT
        hidden = staging.padded(stream, (problem.pairs, problem.width), problem.dtype)
        # The epilogue moves whole chunks, and rounds the product to the layer's type, for which float16 is too narrow.
        fuses = problem.dtype is dtypes.BFLOAT16 and problem.width % 8 == 0 and Spec.of(inputs).is_chunked(1)
        if not fuses or not (product := self._gathering_product(hidden, self.d_out, w_down, None)):
            del hidden  # Its memory serves again.
            return super().differentiate(inputs, slot_weights, d_inputs)
        sums = views.new(stream, (problem.pairs, ceil_div(problem.width, hopper.COLUMNS // 2)), dtypes.FLOAT32)
        by_slot = SlotRows._make(map(Matrix.of, (inputs, slot_weights, d_inputs, hidden, sums)))
        kernel = _differentiating(ragged.candidates(product)[0])
        runner = ragged.TiledRunner(product, kernel, **activations.defines(problem.activation))
        operands = RaggedOperands(Factor(self.d_out), w_down, self.route.sizes)
        runner.launch(Tokens.of(self.d_out, self.route), operands, hidden, stream, by_slot)
        return hidden, sums

    def _gathering_product(self, out: View, by_token: View, weights: Factor, bias: View | None) -> RaggedProblem | None:
        """The ragged dot, if a kernel can gather for it."""
        product = self.product(out, Spec.padded((self.problem.pairs, by_token.shape[1]), by_token.dtype), weights, bias)
        is_plain = weights.data.dtype is by_token.dtype and not weights.scales and out.size > 0
        serves = is_plain and gathering.can_gather(Spec.of(by_token)) and not ragged.HOPPER.refusal(product)
        return product if serves else None
