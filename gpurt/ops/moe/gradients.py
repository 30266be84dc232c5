"""A layer's backward pass in kernels. It computes the first product again, unless the forward pass kept it."""

from collections.abc import Mapping
from typing import NamedTuple

from gpurt import dtypes
from gpurt.families.structs import Matrix
from gpurt.jit.build import Variant
from gpurt.operands import Factor, FactorSpec, Spec, staging
from gpurt.ops.moe import activations, routing, rows
from gpurt.ops.moe.problem import MoeOperands, MoeProblem
from gpurt.ops.ragged_dot import RAGGED_DOT
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem, is_transposed
from gpurt.runtime import Queue, View, copies, views


class SlotRows(NamedTuple):
    """The backward pass's arrays that have a row for each slot; see kernels_src/moe/differentiate.cuh."""

    inputs: Matrix
    weights: Matrix
    d_inputs: Matrix
    hidden: Matrix
    sums: Matrix


class _DifferentiateArguments(NamedTuple):
    rows: SlotRows
    d_hidden: Matrix
    tokens: View
    slots: int
    width: int


class _RouterArguments(NamedTuple):
    d_weights: Matrix
    sums: Matrix
    choices: routing.Choices
    slots: View
    d_out: Matrix
    bias: Matrix
    parts: int
    columns: int


_DIFFERENTIATE = Variant("moe/differentiate.cu", "differentiate", _DifferentiateArguments)
_ROUTER = Variant("moe/router_gradient.cu", "router_gradient", _RouterArguments)


def default_variants() -> list[Variant]:
    bf16 = dtypes.BFLOAT16
    routers = [_ROUTER.also(type=bf16, weight=weight, bias=bf16, has_bias=False) for weight in (bf16, dtypes.FLOAT32)]
    return [_DIFFERENTIATE.also(type=bf16, wide=bf16, activation="swiglu"), *routers]


class Backward:
    """The pass from ragged dots and row kernels. A subclass may fuse the steps that gather."""

    PRODUCTS = "portable"  # the implementation of the ragged dots

    def __init__(self, problem: MoeProblem, operands: MoeOperands, d_out: View, stream: Queue) -> None:
        self.problem, self.operands, self.d_out, self.stream = problem, operands, d_out, stream
        self.route = routing.sort(operands.expert_ids, problem.experts, stream)
        self._gathered: tuple[View, View] | None = None  # the latest matrix to be gathered, and its copy

    @classmethod
    def compute(
        cls,
        problem: MoeProblem,
        operands: MoeOperands,
        d_out: View,
        kept: View | None,
        gradients: Mapping[str, View],
        stream: Queue,
    ) -> None:
        """Write the gradients that are named. ``kept`` is only read."""
        if problem.pairs and problem.experts:
            cls(problem, operands, d_out, stream)._run(kept, gradients)
        else:
            for gradient in gradients.values():
                copies.assign_number(gradient, 0, stream)

    def _run(self, kept: View | None, gradients: Mapping[str, View]) -> None:
        problem, stream, (x, w_up, _, _, weights, bias_up, _) = self.problem, self.stream, self.operands
        d_inputs = staging.padded(stream, problem.kept.shape, problem.dtype)
        if not kept:
            self.multiply_tokens(d_inputs, x.data, w_up, bias_up)  # These pre-activations become their own gradient.
        slot_weights = rows.sort_weights(weights, dtypes.FLOAT32, self.route, stream)
        hidden, sums = self.differentiate(kept or d_inputs, slot_weights, d_inputs)
        if out := gradients.get("weights"):
            self._finish_router(out, sums)
        if out := gradients.get("w_down"):
            self.sum_outer_products(out, hidden, self.d_out)
        # A bias's gradient is the weight gradient of a single input: the routing weight for one, and 1 for the other.
        if out := gradients.get("bias_down"):
            rounded = rows.sort_weights(weights, problem.dtype, self.route, stream)
            self.sum_outer_products(_as_matrices(out), rounded, self.d_out)
        if out := gradients.get("bias_up"):
            copies.assign_number(ones := staging.padded(stream, (problem.pairs, 1), problem.dtype), 1, stream)
            self.multiply(_as_matrices(out), ones.mT, Factor(d_inputs))
        if out := gradients.get("w_up"):
            self.sum_outer_products(out.mT, d_inputs, x.data)
        del hidden  # The tokens' gradient takes its place, or that of the gathered rows.
        self._gathered = None
        if out := gradients.get("x"):
            d_tokens = staging.padded(stream, (problem.pairs, out.shape[1]), problem.dtype)
            self.multiply(d_tokens, d_inputs, w_up.mT)
            rows.combine(out, d_tokens, None, self.route, stream)

    def product(self, out: View, lhs: Spec, rhs: Factor, bias: View | None = None) -> RaggedProblem:
        problem, specs = self.problem, (FactorSpec(lhs), rhs.spec(), Spec.of(bias) if bias else None)
        return RaggedProblem(out.device, *specs, problem.experts, problem.dtype, out.dtype, problem.tf32, clears=False)

    def multiply(self, out: View, lhs: View, rhs: Factor, bias: View | None = None) -> None:
        if out.size:
            product, request = self.product(out, Spec.of(lhs), rhs, bias), RAGGED_DOT.request(self.PRODUCTS)
            runner = RAGGED_DOT.choose(product, request, self.stream).runner
            runner(RaggedOperands(Factor(lhs), rhs, self.route.sizes, bias), out, self.stream)

    def multiply_tokens(self, out: View, by_token: View, weights: Factor, bias: View | None = None) -> None:
        """Give each slot the product of its token's row and its expert's weights."""
        self.multiply(out, self._gather(by_token), weights, bias)

    def sum_outer_products(self, out: View, by_slot: View, by_token: View) -> None:
        """Give each expert the sum, over its slots, of the slot's row as a column times its token's row."""
        left, right = by_slot, self._gather(by_token)
        if is_transposed(out):
            out, left, right = out.mT, right, left
        self.multiply(out, left.mT, Factor(right))

    def differentiate(self, inputs: View, slot_weights: View, d_inputs: View) -> tuple[View, View]:
        """Write ``d_inputs``. Return the weighted activations, and the parts of each routing weight's gradient."""
        problem, stream = self.problem, self.stream
        d_hidden = staging.padded(stream, (problem.pairs, problem.width), problem.unweighted_type)
        hidden = d_hidden if d_hidden.dtype is problem.dtype else staging.padded(stream, d_hidden.shape, problem.dtype)
        sums = views.new(stream, (problem.pairs, 1), dtypes.FLOAT32)
        self.multiply_tokens(d_hidden, self.d_out, self.operands.w_down.mT)
        by_slot = SlotRows._make(map(Matrix.of, (inputs, slot_weights, d_inputs, hidden, sums)))
        arguments = _DifferentiateArguments(by_slot, Matrix.of(d_hidden), self.route.tokens, *hidden.shape)
        variant = _DIFFERENTIATE.also(type=hidden.dtype, wide=d_hidden.dtype, **activations.defines(problem.activation))
        rows.launch_threads(stream, variant, problem.pairs * stream.device.info.warp_size, arguments)
        return hidden, sums

    def _finish_router(self, d_weights: View, sums: View) -> None:
        d_out, bias, route = self.d_out, self.operands.bias_down, self.route
        variant = _ROUTER.also(
            type=d_out.dtype, weight=d_weights.dtype, bias=(bias or d_out).dtype, has_bias=bool(bias)
        )
        given = Matrix.of(d_out), Matrix.of(bias), sums.shape[1], d_out.shape[1]
        arguments = _RouterArguments(Matrix.of(d_weights), Matrix.of(sums), route.choices, route.slots, *given)
        lanes = self.stream.device.info.warp_size if bias else 1
        rows.launch_threads(self.stream, variant, self.problem.pairs * lanes, arguments)

    def _gather(self, by_token: View) -> View:
        """Only one copy exists at a time, so x may be gathered twice. That saves a third of the scratch."""
        if not self._gathered or self._gathered[0] is not by_token:
            self._gathered = None  # The new copy takes the old one's place.
            self._gathered = by_token, rows.gather(Factor(by_token), self.route, self.stream).data
        return self._gathered[1]


def _as_matrices(biases: View) -> View:
    """View each expert's bias as a matrix with one row."""
    return biases.strided((biases.shape[0], 1, biases.shape[1]), (biases.strides[0], *biases.strides))
