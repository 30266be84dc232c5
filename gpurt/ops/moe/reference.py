"""A layer in NumPy, forward and backward: the cpu device's implementation, and the op's definition."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from gpurt.families import host
from gpurt.operands import Values, rescaling
from gpurt.ops.moe import activations
from gpurt.ops.moe.activations import Activation
from gpurt.ops.moe.layer import MoeImplementation
from gpurt.ops.moe.problem import MoeOperands, MoeProblem
from gpurt.runtime import Queue, View, copies, host_view

_LIMIT, _SLOPE = 7, 1.702  # gpt-oss's
_LINEAR, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # gelu's
_Activated: TypeAlias = tuple[Values, Values, Values]  # the value, and its derivatives by the gate and by the up


def _halves(activation: Activation, inputs: Values) -> tuple[Values, Values]:
    """Views of the gates and the ups. Without a gate, the ups are ones."""
    if not activations.is_gated(activation):
        return inputs, np.ones_like(inputs)
    width = inputs.shape[1] // 2
    return (inputs[:, ::2], inputs[:, 1::2]) if activation == "gpt_oss" else (inputs[:, :width], inputs[:, width:])


def _activate(activation: Activation, inputs: Values) -> _Activated:
    """The activation and its derivatives, as in kernels_src/moe/activation.cuh."""
    gate, up = _halves(activation, inputs)
    if activation == "relu":
        return np.where(gate < 0, 0, gate), (gate > 0) * up, up
    if activation == "relu2":
        positive = np.maximum(gate, 0)
        return positive**2, 2 * positive, up
    if activation == "swiglu":
        return _times_sigmoid(gate, gate, 1, up)
    if activation == "gpt_oss":
        return _clamped(gate, up, _LIMIT, _SLOPE, 1)
    if isinstance(activation, tuple):
        return _clamped(gate, up, activation[1], 1, 0)
    return _times_sigmoid(gate, _LINEAR * gate * (1 + _CUBIC * gate**2), _LINEAR * (1 + 3 * _CUBIC * gate**2), up)


def _clamped(gate: Values, up: Values, limit: float, slope: float, shift: float) -> _Activated:
    low = np.minimum(gate, limit)
    value, by_gate, by_up = _times_sigmoid(low, slope * low, slope, np.clip(up, -limit, limit) + shift)
    return value, np.where(gate > limit, 0, by_gate), np.where(abs(up) > limit, 0, by_up)


def _times_sigmoid(x: Values, inner: Values, slope: Values | float, factor: Values) -> _Activated:
    sig = 1 / (1 + np.exp(-inner))
    return x * sig * factor, (sig + x * sig * (1 - sig) * slope) * factor, x * sig


class HostLayer:
    """It reads its operands when it computes, and rounds nothing on the way."""

    def __init__(self, operands: MoeOperands, activation: Activation, acc: type = np.float32) -> None:
        self._x, self._w_up, self._w_down = (rescaling.host_reader(factor, np.dtype(acc)) for factor in operands[:3])
        self._ids, self._weights = host_view(operands.expert_ids), host_view(operands.weights)
        up, down = (None if bias is None else host_view(bias) for bias in operands[5:])
        self._biases = {"up": up, "down": down}
        self._experts, self._activation, self._acc = operands.w_up.data.shape[0], activation, acc

    @np.errstate(all="ignore")
    def forward(self, out: Values, kept: Values | None = None) -> None:
        """``kept`` receives the first product."""
        x = self._x()
        total = np.zeros_like(x)
        for expert, (tokens, _), slots, weights in self._routes():
            inputs = self._linear("up", x[tokens], expert)
            if kept is not None:
                copies.assign(kept[slots], inputs)
            hidden = _activate(self._activation, inputs)[0]
            np.add.at(total, tokens, weights * self._linear("down", hidden, expert))
        copies.assign(out, total)

    @np.errstate(all="ignore")
    def backward(self, d_out: Values, gradients: Mapping[str, Values], kept: Values | None = None) -> None:
        """Write the gradients of the operands that are named."""
        x = self._x()
        d_x = np.zeros_like(x)
        for gradient in gradients.values():
            gradient[...] = 0
        for expert, pairs, slots, weights in self._routes():
            rows, incoming = x[pairs[0]], d_out[pairs[0]].astype(x.dtype)
            inputs = self._linear("up", rows, expert) if kept is None else kept[slots].astype(x.dtype)
            hidden, by_gate, by_up = _activate(self._activation, inputs)
            d_results = weights * incoming
            d_hidden, d_inputs = d_results @ self._w_down(expert).T, np.empty_like(inputs)
            for half, slope in zip(_halves(self._activation, d_inputs), (by_gate, by_up), strict=True):
                half[...] = d_hidden * slope
            np.add.at(d_x, pairs[0], d_inputs @ self._w_up(expert).T)
            for name, left, right in (("up", rows, d_inputs), ("down", hidden, d_results)):
                if f"w_{name}" in gradients:
                    gradients[f"w_{name}"][expert] = left.T @ right
                if f"bias_{name}" in gradients:
                    gradients[f"bias_{name}"][expert] = right.sum(0)
            if "weights" in gradients:
                gradients["weights"][pairs] = (incoming * self._linear("down", hidden, expert)).sum(1)
        if "x" in gradients:
            gradients["x"][...] = d_x

    def _routes(self) -> Iterator[tuple[int, tuple[Values, ...], slice, Values]]:
        """Each expert that is chosen, where it is, the slots that ``routing.sort`` gives it, and its weights."""
        end = 0
        for expert in np.unique(self._ids).tolist():
            if 0 <= expert < self._experts:
                pairs = np.nonzero(self._ids == expert)
                start, end = end, end + len(pairs[0])
                yield expert, pairs, slice(start, end), self._weights[pairs].astype(self._acc)[:, None]

    def _linear(self, name: str, rows: Values, expert: int) -> Values:
        """The expert's "up" or "down" product, with its bias."""
        product, bias = rows @ (self._w_up if name == "up" else self._w_down)(expert), self._biases[name]
        return product if bias is None else product + bias[expert].astype(self._acc)


def _prepare(problem: MoeProblem, operands: MoeOperands, outs: View | tuple[View, View]) -> host.Computation:
    results = map(host_view, [outs] if isinstance(outs, View) else outs)
    return functools.partial(HostLayer(operands, problem.activation).forward, *results)


def _backward(
    problem: MoeProblem, operands: MoeOperands, d_out: View, kept: View | None, out: Mapping[str, View], stream: Queue
) -> None:
    gradients = {name: host_view(each) for name, each in out.items()}
    layer, saved = HostLayer(operands, problem.activation), [kept] if kept else []
    work = functools.partial(layer.backward, host_view(d_out), gradients, *map(host_view, saved))
    copies.run_on_host(stream, work, [d_out, *saved, *operands.arrays().values()], list(out.values()))


_FORWARD = host.implementation("two NumPy products in float32 for each expert", _prepare)
NUMPY = MoeImplementation(**vars(_FORWARD), backward=_backward)
