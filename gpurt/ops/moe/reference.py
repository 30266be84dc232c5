"""A layer in NumPy, forward and backward: the cpu device's implementation, and the op's definition."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from gpurt.families import host
from gpurt.operands import Values, rescaling
from gpurt.ops.moe import activations
from gpurt.ops.moe.layer import MoeImplementation
from gpurt.ops.moe.problem import MoeOperands, MoeProblem
from gpurt.runtime import Queue, View, copies, host_view


class HostLayer:
    """It reads its operands when it computes, and rounds nothing on the way."""

    def __init__(self, operands: MoeOperands, activation: str, acc: type = np.float32) -> None:
        self._x, self._w_up, self._w_down = (rescaling.host_reader(factor, np.dtype(acc)) for factor in operands[:3])
        self._ids, self._weights = host_view(operands.expert_ids), host_view(operands.weights)
        self._bias_up, self._bias_down = (None if bias is None else host_view(bias) for bias in operands[5:])
        self._experts, self._activation, self._acc = operands.w_up.data.shape[0], activation, acc

    @np.errstate(all="ignore")
    def forward(self, out: Values) -> None:
        x = self._x()
        total = np.zeros_like(x)
        for expert, (tokens, _), weights in self._routes():
            hidden = activations.activate(self._activation, self._inputs(x[tokens], expert)).value
            np.add.at(total, tokens, weights * self._results(hidden, expert))
        copies.assign(out, total)

    @np.errstate(all="ignore")
    def backward(self, d_out: Values, gradients: Mapping[str, Values]) -> None:
        """Write the gradients of the operands that are named."""
        x = self._x()
        d_x = np.zeros_like(x)
        for gradient in gradients.values():
            gradient[...] = 0
        for expert, pairs, weights in self._routes():
            rows, incoming = x[pairs[0]], d_out[pairs[0]].astype(x.dtype)
            inputs = self._inputs(rows, expert)
            hidden, by_gate, by_up = activations.activate(self._activation, inputs)
            d_results = weights * incoming
            d_hidden, d_inputs = d_results @ self._w_down(expert).T, np.empty_like(inputs)
            for half, slope in zip(activations.halves(self._activation, d_inputs), (by_gate, by_up), strict=True):
                half[...] = d_hidden * slope
            np.add.at(d_x, pairs[0], d_inputs @ self._w_up(expert).T)
            for name, left, right in (("up", rows, d_inputs), ("down", hidden, d_results)):
                if f"w_{name}" in gradients:
                    gradients[f"w_{name}"][expert] = left.T @ right
                if f"bias_{name}" in gradients:
                    gradients[f"bias_{name}"][expert] = right.sum(0)
            if "weights" in gradients:
                gradients["weights"][pairs] = (incoming * self._results(hidden, expert)).sum(1)
        if "x" in gradients:
            gradients["x"][...] = d_x

    def _routes(self) -> Iterator[tuple[int, tuple[Values, ...], Values]]:
        """Each expert that is chosen, where it is, and a column of its weights."""
        for expert in np.unique(self._ids).tolist():
            if 0 <= expert < self._experts:
                pairs = np.nonzero(self._ids == expert)
                yield expert, pairs, self._weights[pairs].astype(self._acc)[:, None]

    def _inputs(self, rows: Values, expert: int) -> Values:
        return self._biased(rows @ self._w_up(expert), self._bias_up, expert)

    def _results(self, hidden: Values, expert: int) -> Values:
        return self._biased(hidden @ self._w_down(expert), self._bias_down, expert)

    def _biased(self, product: Values, bias: Values | None, expert: int) -> Values:
        return product if bias is None else product + bias[expert].astype(self._acc)


def _prepare(problem: MoeProblem, operands: MoeOperands, out: View) -> host.Computation:
    return functools.partial(HostLayer(operands, problem.activation).forward, host_view(out))


def _backward(problem: MoeProblem, operands: MoeOperands, d_out: View, out: Mapping[str, View], stream: Queue) -> None:
    gradients = {name: host_view(each) for name, each in out.items()}
    work = functools.partial(HostLayer(operands, problem.activation).backward, host_view(d_out), gradients)
    copies.run_on_host(stream, work, [d_out, *operands.arrays().values()], list(out.values()))


_FORWARD = host.implementation("two NumPy products in float32 for each expert", _prepare)
NUMPY = MoeImplementation(**vars(_FORWARD), backward=_backward)
