"""A layer from its pieces: sort, first product, second product, combine. An implementation supplies the products."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpurt import dtypes
from gpurt.dispatch import Implementation, Runner
from gpurt.layout import ceil_div
from gpurt.operands import BLOCK, ArrayOutput, Factor, FactorSpec, ScaledOutput, Spec, outputs, staging
from gpurt.ops.moe import routing, rows
from gpurt.ops.moe.problem import MoeOperands, MoeProblem
from gpurt.ops.moe.routing import Routing
from gpurt.ops.quantize.portable import quantize_into
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.runtime import Queue, View, copies


@dataclass(frozen=True, eq=False, kw_only=True)
class MoeImplementation(Implementation[MoeProblem, MoeOperands]):
    """In place of the result, its runners also take a pair: the result, and where to keep the first product."""

    # It takes d_out, the first product if that was kept, and the gradients to write.
    backward: Callable[[MoeProblem, MoeOperands, View, View | None, Mapping[str, View], Queue], None]


def quantized_hidden(problem: MoeProblem) -> ScaledOutput | None:
    """The hidden layer in fp8. Nothing is quantized unless the caller has quantized x."""
    if problem.x.data.dtype not in dtypes.FP8 or problem.w_down.data.dtype not in dtypes.FP8:
        return None
    data = ArrayOutput((problem.pairs, problem.width), problem.x.data.dtype)
    return ScaledOutput(data, (problem.pairs, ceil_div(problem.width, BLOCK)), (1, BLOCK))


def products(problem: MoeProblem) -> tuple[RaggedProblem, RaggedProblem]:
    """The layer's two ragged dots. The first takes x as ``rows.gather`` lays it out."""
    x, pairs = problem.x, problem.pairs
    tokens = FactorSpec(Spec.padded((pairs, x.data.shape[1]), x.data.dtype))
    if x.scales:
        scales = Spec.dense((pairs, x.scales.shape[1]), x.scales.dtype, (1, 0))
        tokens = FactorSpec(tokens.data, scales, (1, x.extents[1]))
    hidden = FactorSpec(Spec.padded((pairs, problem.width), problem.dtype))
    if quantized := quantized_hidden(problem):
        hidden = FactorSpec(quantized.data.spec, quantized.parts[1].spec, (1, BLOCK))
    common = problem.experts, problem.dtype, problem.dtype, problem.tf32
    up = RaggedProblem(problem.device, tokens, problem.w_up, problem.bias_up, *common, clears=False)
    return up, up._replace(lhs=hidden, rhs=problem.w_down, bias=problem.bias_down, out_type=problem.unweighted_type)


class Layer:
    """The runner of a layer, given those of its two ragged dots."""

    FIRST_HALF = "a gather, {}, and passes for activating{}"

    def __init__(self, problem: MoeProblem, first: Runner[RaggedOperands], second: Runner[RaggedOperands]) -> None:
        self.problem, self._first, self._second, self.name = problem, first, second, f"{first.name} {second.name}"

    @property
    def description(self) -> str:
        quantized = " and quantizing" if quantized_hidden(self.problem) else ""
        return f"{self.FIRST_HALF.format(self._first.description, quantized)}; then {self._second.description}"

    def first_half(self, operands: MoeOperands, route: Routing, kept: View | None, stream: Queue) -> Factor:
        """Compute the hidden activations, a row for each slot. ``kept`` receives the first product."""
        problem = self.problem
        inputs = kept or staging.padded(stream, (problem.pairs, problem.w_up.shape[2]), problem.dtype)
        if inputs.size:
            tokens = rows.gather(operands.x, route, stream)
            self._first(RaggedOperands(tokens, operands.w_up, route.sizes, operands.bias_up), inputs, stream)
        hidden = staging.padded(stream, (problem.pairs, problem.width), problem.dtype)
        rows.activate(hidden, inputs, problem.activation, route, stream)
        if not (quantized := quantized_hidden(problem)):
            return Factor(hidden)
        scaled = quantized.join(outputs.allocated(quantized, stream, purpose="scratch"))
        quantize_into(scaled, hidden, None, stream)
        return scaled.factor

    def __call__(self, operands: MoeOperands, out: View | tuple[View, View], stream: Queue) -> None:
        problem, (out, kept) = self.problem, (out, None) if isinstance(out, View) else out
        if not problem.pairs or not problem.experts:
            copies.assign_number(out, 0, stream)
            return
        route = routing.sort(operands.expert_ids, problem.experts, stream)
        hidden = self.first_half(operands, route, kept, stream)
        if not out.size:
            return
        results = staging.padded(stream, (problem.pairs, out.shape[1]), problem.unweighted_type)
        self._second(RaggedOperands(hidden, operands.w_down, route.sizes, operands.bias_down), results, stream)
        rows.combine(out, results, operands.weights, route, stream)
