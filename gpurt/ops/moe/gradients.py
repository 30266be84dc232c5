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
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.runtime import Queue, View, copies, views


class ActivationRows(NamedTuple):
    """See kernels_src/moe/differentiate.cuh."""

    inputs: Matrix
    d_inputs: Matrix
    hidden: Matrix


class _Arguments(NamedTuple):
    d_weights: Matrix
    rows: ActivationRows
    d_hidden: Matrix
    choices: routing.Choices
    slots: View
    weights: Matrix
    d_out: Matrix
    bias: Matrix
    width: int
    columns: int


_DIFFERENTIATE = Variant("moe/differentiate.cu", "differentiate", _Arguments)
_BF16 = dtypes.BFLOAT16
DEFAULT_VARIANT = _DIFFERENTIATE.also(
    type=_BF16, weight=_BF16, bias=_BF16, wide=_BF16, finishes=False, activation="swiglu"
)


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
        d_weights = gradients.get("weights") or views.new(stream, weights.shape, weights.dtype)
        hidden = self.differentiate(d_weights, kept or d_inputs, d_inputs)
        if out := gradients.get("w_down"):
            self.sum_outer_products(out, hidden, self.d_out)
        # A bias's gradient is the weight gradient of a single input: the routing weight for one, and 1 for the other.
        if out := gradients.get("bias_down"):
            shares = rows.sort_weights(weights, problem.dtype, self.route, stream)
            self.sum_outer_products(_as_matrices(out), shares, self.d_out)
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
        if out.strides[1] < out.strides[2]:
            out, left, right = out.mT, right, left
        self.multiply(out, left.mT, Factor(right))

    def differentiate(self, d_weights: View, inputs: View, d_inputs: View) -> View:
        """Write the gradients of the routing weights and the pre-activations. Return the weighted activations."""
        problem, stream = self.problem, self.stream
        d_hidden = staging.padded(stream, (problem.pairs, problem.width), problem.unweighted_type)
        hidden = d_hidden if d_hidden.dtype is problem.dtype else staging.padded(stream, d_hidden.shape, problem.dtype)
        self.multiply_tokens(d_hidden, self.d_out, self.operands.w_down.mT)
        self.launch_by_pair(d_weights, ActivationRows(*map(Matrix.of, (inputs, d_inputs, hidden))), d_hidden, False)
        return hidden

    def launch_by_pair(self, d_weights: View, by_slot: ActivationRows, d_hidden: View, finishes: bool) -> None:
        """See kernels_src/moe/differentiate.cu."""
        d_out, weights, bias, route = self.d_out, self.operands.weights, self.operands.bias_down, self.route
        variant = _DIFFERENTIATE.also(type=d_out.dtype, weight=weights.dtype, bias=(bias or d_out).dtype)
        variant = variant.also(wide=d_hidden.dtype, finishes=finishes, **activations.defines(self.problem.activation))
        given = Matrix.of(weights), Matrix.of(d_out), Matrix.of(bias), d_hidden.shape[1], d_out.shape[1]
        arguments = _Arguments(Matrix.of(d_weights), by_slot, Matrix.of(d_hidden), route.choices, route.slots, *given)
        rows.launch_threads(self.stream, variant, self.problem.pairs * self.stream.device.info.warp_size, arguments)

    def _gather(self, by_token: View) -> View:
        if not self._gathered or self._gathered[0] is not by_token:
            self._gathered = None  # The new copy takes the old one's place.
            self._gathered = by_token, rows.gather(Factor(by_token), self.route, self.stream).data
        return self._gathered[1]


def _as_matrices(biases: View) -> View:
    """Each as a matrix with one row."""
    return biases.strided((biases.shape[0], 1, biases.shape[1]), (biases.strides[0], *biases.strides))
