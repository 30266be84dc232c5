"""A layer's backward pass. It recomputes the first product, so the forward pass keeps nothing for it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from gpurt import dtypes, layout, settings
from gpurt.ops import matrices
from gpurt.ops.factors import Factor
from gpurt.ops.moe import MOE, reference, routing, rows
from gpurt.ops.moe.problem import MoeOperands, MoeProblem, describe
from gpurt.ops.operands import FLOATS, Operand, check_type, common_device
from gpurt.ops.outputs import ArrayOutput
from gpurt.ops.ragged_dot import RAGGED_DOT
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.ops.specs import Spec
from gpurt.runtime import arrays, copies, importing, streams
from gpurt.runtime.arrays import Array
from gpurt.runtime.exporting import host_view
from gpurt.runtime.streams import Stream, StreamLike

_DIFFERENTIABLE = ("x", "w_up", "w_down", "weights", "bias_up", "bias_down")


def moe_backward(
    d_out: Operand,
    *operands: Any,
    out: Mapping[str, Operand] | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
    **options: Any,
) -> dict[str, Array]:
    """The gradients of ``moe(*operands, **options)`` by name, each with its operand's type and memory order.

    They are those that ``out`` names, or else those of every operand that can have one, which fp8 weights cannot.
    """
    problem, described = describe(*operands, **options)
    d_out, inputs = importing.view(d_out, "moe: d_out"), described.arrays()
    common_device("moe", {**inputs, "d_out": d_out})
    check_type("moe: x", inputs["x"]._type, FLOATS)
    check_type("moe: d_out", d_out._type, [problem.dtype])
    if d_out.shape != problem.output.shape:
        raise ValueError(f"moe: d_out has shape {d_out.shape}, but the result has shape {problem.output.shape}")
    possible = [name for name in _DIFFERENTIABLE if name in inputs and inputs[name]._type not in dtypes.FP8]
    given = {}
    for name, target in (out or {}).items():
        like = inputs[settings.one_of(name, possible, "moe: a wanted gradient")]
        (given[name],) = ArrayOutput(like.shape, like._type).check("moe", target, problem.device, inputs)

    family = MOE.plan(problem, impl).impl
    chosen = streams.resolve(stream, problem.device, [array._buffer for array in (d_out, *inputs.values())])
    gradients = {name: _like(inputs[name], chosen) for name in possible} if out is None else given
    if family == reference.NAME:
        layer, views = (
            reference.HostLayer(described, problem.activation),
            {name: host_view(each) for name, each in gradients.items()},
        )
        work = functools.partial(layer.backward, host_view(d_out), views)
        copies.run_on_host(chosen, work, [d_out, *inputs.values()], list(gradients.values()))
    elif problem.pairs and problem.experts:
        _Pass(problem, described, "fused" if family == "hopper" else family, chosen).run(d_out, gradients)
    else:
        for gradient in gradients.values():
            copies.assign_number(gradient, 0, chosen)
    return gradients


def _like(array: Array, stream: Stream) -> Array:
    return arrays.new(stream, array.shape, array._type, layout.memory_order(array.strides), "a result")


class _Pass:
    def __init__(self, problem: MoeProblem, operands: MoeOperands, impl: str, stream: Stream) -> None:
        self._problem, self._operands, self._impl, self._stream = problem, operands, impl, stream
        self._route = routing.sort(operands.expert_ids, problem.experts, stream)

    def run(self, d_out: Array, gradients: Mapping[str, Array]) -> None:
        operands, route, stream = self._operands, self._route, self._stream
        tokens, incoming = (rows.gather(each, route, stream) for each in (operands.x, Factor(d_out)))
        layer = self._problem
        d_inputs = self._product(tokens, operands.w_up, bias=operands.bias_up)  # It becomes that in place.
        d_hidden = matrices.padded(stream, (layer.pairs, layer.width), layer.unweighted_type)
        self._product(incoming, operands.w_down.mT, out=d_hidden)
        is_alike = d_hidden._type is layer.dtype
        weighted_hidden = d_hidden if is_alike else matrices.padded(stream, d_hidden.shape, layer.dtype)
        slot_weights = matrices.padded(stream, (len(d_inputs), 1), d_inputs._type)
        d_weights = gradients["weights"] if "weights" in gradients else _like(operands.weights, stream)
        by_slot, activation = (d_inputs, d_hidden, weighted_hidden, slot_weights), layer.activation
        rows.differentiate(d_weights, by_slot, operands.weights, d_out, operands.bias_down, activation, route, stream)
        del by_slot, d_hidden

        for name, left, right in (("w_down", weighted_hidden, incoming.data), ("w_up", tokens.data, d_inputs)):
            if name in gradients:
                self._weight_gradient(left, right, gradients[name])
        for name, weights, right in (("bias_down", slot_weights, incoming.data), ("bias_up", None, d_inputs)):
            if name in gradients:
                self._bias_gradient(weights, right, gradients[name])
        del tokens, incoming, weighted_hidden, left, right  # the last product can have their memory
        if "x" in gradients:
            rows.combine(gradients["x"], self._product(Factor(d_inputs), operands.w_up.mT), None, route, stream)

    def _weight_gradient(self, left: Array, right: Array, out: Array) -> None:
        if out.strides[1] < out.strides[2]:
            left, right, out = right, left, out.mT
        self._product(Factor(left.T), Factor(right), out=out)

    def _bias_gradient(self, weights: Array | None, rows: Array, out: Array) -> None:
        """The weight gradient of a single input: a column of ``weights``, or else of ones."""
        if weights is None:
            weights = matrices.padded(self._stream, (len(rows), 1), rows._type)
            copies.assign_number(weights, 1, self._stream)
        each_a_matrix = out._view((len(out), 1, out.shape[1]), (out.strides[0], *out.strides))
        self._product(Factor(weights.T), Factor(rows), out=each_a_matrix)

    def _product(self, lhs: Factor, rhs: Factor, bias: Array | None = None, out: Array | None = None) -> Array:
        layer = self._problem
        if out is None:
            out = matrices.padded(self._stream, (len(lhs.data), rhs.data.shape[2]), layer.dtype)
        specs = lhs.spec(), rhs.spec(), None if bias is None else Spec.of(bias)
        problem = RaggedProblem(layer.device, *specs, layer.experts, layer.dtype, out._type, layer.tf32, clears=False)
        RAGGED_DOT.plan(problem, self._impl)._run(RaggedOperands(lhs, rhs, self._route.sizes, bias), out, self._stream)
        return out
