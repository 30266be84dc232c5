"""A layer from its pieces: sort, first product, second product, combine. A family supplies the products."""

from __future__ import annotations

from typing import Protocol

from gpurt import dtypes
from gpurt.layout import ceil_div
from gpurt.ops import matrices
from gpurt.ops.factors import BLOCK, Factor, FactorSpec
from gpurt.ops.moe import routing, rows
from gpurt.ops.moe.problem import MoeOperands, MoeProblem
from gpurt.ops.moe.routing import Routing
from gpurt.ops.protocol import Runner
from gpurt.ops.quantize import quantize
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.ops.specs import Spec
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream


def _stays_in_fp8(problem: MoeProblem) -> bool:
    """Nothing is quantized unless the caller has quantized x."""
    return problem.x.data.dtype in dtypes.FP8 and problem.w_down.data.dtype in dtypes.FP8


def products(problem: MoeProblem) -> tuple[RaggedProblem, RaggedProblem]:
    shape = problem.pairs, problem.width
    hidden = FactorSpec(matrices.padded_spec(shape, problem.dtype))
    if _stays_in_fp8(problem):
        scales = Spec.dense((problem.pairs, ceil_div(problem.width, BLOCK)), dtypes.FLOAT32, (1, 0))
        hidden = FactorSpec(Spec.dense(shape, problem.x.data.dtype), scales, (1, BLOCK))
    tokens = rows.gathered(problem.x, problem.pairs)
    common = problem.experts, problem.dtype, problem.dtype, problem.tf32, False
    up = RaggedProblem(problem.device, tokens, problem.w_up, problem.bias_up, *common)
    return up, up._replace(lhs=hidden, rhs=problem.w_down, bias=problem.bias_down, out_type=problem.unweighted_type)


class FirstHalf(Protocol):
    """From x to the hidden activations, a row for each slot."""

    name: str
    description: str
    workspace_bytes: int

    def __call__(self, operands: MoeOperands, route: Routing, stream: Stream) -> Array: ...


class InThreePasses:
    def __init__(self, problem: MoeProblem, product: Runner[RaggedOperands]) -> None:
        self._problem, self._product = problem, product
        self._shape = problem.pairs, problem.w_up.data.shape[2]
        self.name = product.name
        self.description = f"a gather, {product.description}, and the activation"
        tokens = rows.gathered(problem.x, problem.pairs)
        gathered = sum(matrices.padded_bytes(each.shape, each.dtype) for each in (tokens.data, tokens.scales) if each)
        self.workspace_bytes = product.workspace_bytes + gathered + matrices.padded_bytes(self._shape, problem.dtype)

    def __call__(self, operands: MoeOperands, route: Routing, stream: Stream) -> Array:
        inputs = matrices.padded(stream, self._shape, self._problem.dtype)
        if inputs.size:
            tokens = rows.gather(operands.x, route, stream)
            self._product(RaggedOperands(tokens, operands.w_up, route.sizes, operands.bias_up), inputs, stream)
        return rows.activate(inputs, self._problem.activation, route, stream)


class Layer:
    def __init__(self, problem: MoeProblem, first: FirstHalf, second: Runner[RaggedOperands]) -> None:
        self._problem, self._first, self._second = problem, first, second
        self._quantizes = _stays_in_fp8(problem)
        self._results = problem.pairs, problem.x.data.shape[1]
        self.name = f"{first.name} {second.name}"
        between = "quantization, and " if self._quantizes else ""
        self.description = f"{first.description}; then {between}{second.description}"
        own = routing.scratch_bytes(problem.pairs, problem.experts)
        own += matrices.padded_bytes((problem.pairs, problem.width), problem.dtype)
        own += matrices.padded_bytes(self._results, problem.unweighted_type)
        if self._quantizes:
            own += problem.pairs * (problem.width + 4 * ceil_div(problem.width, BLOCK))
        self.workspace_bytes = first.workspace_bytes + second.workspace_bytes + own

    def __call__(self, operands: MoeOperands, out: Array, stream: Stream) -> None:
        problem = self._problem
        if not problem.pairs or not problem.experts:
            copies.assign_number(out, 0, stream)
            return
        route = routing.sort(operands.expert_ids, problem.experts, stream)
        hidden = Factor(self._first(operands, route, stream))
        if self._quantizes:
            hidden = quantize(hidden.data, operands.x.data._type, block=(1, BLOCK), stream=stream)._factor
        results = matrices.padded(stream, self._results, problem.unweighted_type)
        self._second(RaggedOperands(hidden, operands.w_down, route.sizes, operands.bias_down), results, stream)
        rows.combine(out, results, operands.weights, route, stream)
