"""A layer's backward pass in kernels. It computes the first product again, unless the forward pass kept it."""

from collections.abc import Mapping
from typing import NamedTuple

from gpurt import dtypes
from gpurt.families.structs import Matrix
from gpurt.jit.build import Variant
from gpurt.operands import Factor, Spec, staging
from gpurt.ops.moe import activations, routing, rows
from gpurt.ops.moe.problem import MoeOperands, MoeProblem
from gpurt.ops.ragged_dot import RAGGED_DOT
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.runtime import Queue, View, copies, views


class _Rows(NamedTuple):
    inputs: Matrix
    d_inputs: Matrix
    d_hidden: Matrix
    hidden: Matrix
    weights: Matrix


class _Arguments(NamedTuple):
    d_weights: Matrix
    rows: _Rows
    choices: routing.Choices
    slots: View
    weights: Matrix
    d_out: Matrix
    bias: Matrix
    width: int
    columns: int


_DIFFERENTIATE = Variant("moe/differentiate.cu", "differentiate", _Arguments).also(batch=routing.BATCH)
_BF16 = dtypes.BFLOAT16
DEFAULT_VARIANT = _DIFFERENTIATE.also(type=_BF16, weight=_BF16, bias=_BF16, wide=_BF16, activation="swiglu")


def compute(
    impl: str,
    problem: MoeProblem,
    operands: MoeOperands,
    d_out: View,
    kept: View | None,
    gradients: Mapping[str, View],
    stream: Queue,
) -> None:
    """Write the gradients that are named. ``impl`` is that of the ragged dots, and ``kept`` is only read."""
    if not problem.pairs or not problem.experts:
        for gradient in gradients.values():
            copies.assign_number(gradient, 0, stream)
        return
    x, w_up, w_down, ids, weights, bias_up, bias_down = operands
    route = routing.sort(ids, problem.experts, stream)

    def multiply(out: View, lhs: View, rhs: Factor, bias: View | None = None) -> None:
        specs = Factor(lhs).spec(), rhs.spec(), Spec.of(bias) if bias else None
        product = RaggedProblem(out.device, *specs, problem.experts, problem.dtype, out.dtype, problem.tf32, False)
        if out.size:
            runner = RAGGED_DOT.choose(product, RAGGED_DOT.request(impl), stream).runner
            runner(RaggedOperands(Factor(lhs), rhs, route.sizes, bias), out, stream)

    # All of these come before the products, so that the products can share one piece of scratch for their copies.
    incoming = rows.gather(Factor(d_out), route, stream).data
    # If no product reads the tokens, their gradient takes the place of the incoming one instead.
    tokens = rows.gather(x, route, stream).data if not kept or "w_up" in gradients else incoming
    d_inputs = staging.padded(stream, (problem.pairs, w_up.shape[2]), problem.dtype)
    d_hidden = staging.padded(stream, (problem.pairs, problem.width), problem.unweighted_type)
    hidden = d_hidden if d_hidden.dtype is problem.dtype else staging.padded(stream, d_hidden.shape, problem.dtype)
    slot_weights = staging.padded(stream, (problem.pairs, 1), problem.dtype)
    d_weights = gradients.get("weights") or views.new(stream, weights.shape, weights.dtype)

    if not kept:
        multiply(d_inputs, tokens, w_up, bias_up)  # The kernel turns these pre-activations into their gradient.
    multiply(d_hidden, incoming, w_down.mT)
    types = {"type": d_out.dtype, "weight": weights.dtype, "bias": (bias_down or d_out).dtype, "wide": d_hidden.dtype}
    by_slot = _Rows._make(map(Matrix.of, (kept or d_inputs, d_inputs, d_hidden, hidden, slot_weights)))
    given = Matrix.of(weights), Matrix.of(d_out), Matrix.of(bias_down), problem.width, d_out.shape[1]
    arguments = _Arguments(Matrix.of(d_weights), by_slot, route.choices, route.slots, *given)
    variant = _DIFFERENTIATE.also(**types, **activations.defines(problem.activation))
    rows.launch_threads(stream, variant, problem.pairs * stream.device.info.warp_size, arguments)

    for name, left, right in (("w_down", hidden, incoming), ("w_up", tokens, d_inputs)):
        if (out := gradients.get(name)) and out.strides[1] < out.strides[2]:
            multiply(out.mT, right.mT, Factor(left))
        elif out:
            multiply(out, left.mT, Factor(right))
    # A bias's gradient is the weight gradient of a single input: the routing weight for one, and 1 for the other.
    for name, right in (("bias_down", incoming), ("bias_up", d_inputs)):
        if out := gradients.get(name):
            if name == "bias_up":
                copies.assign_number(slot_weights, 1, stream)
            one_row_each = out.strided((out.shape[0], 1, out.shape[1]), (out.strides[0], *out.strides))
            multiply(one_row_each, slot_weights.mT, Factor(right))
    if out := gradients.get("x"):
        multiply(tokens, d_inputs, w_up.mT)  # Nothing reads these rows any more.
        rows.combine(out, tokens, None, route, stream)
