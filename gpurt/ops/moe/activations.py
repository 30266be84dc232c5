"""An expert's activations in NumPy; see kernels_src/moe/activation.cuh."""

import math
from typing import NamedTuple

import numpy as np

from gpurt.operands import Values

GATED = ("swiglu", "geglu", "gpt_oss")
NAMES = (*GATED, "gelu", "relu")

_LIMIT, _SLOPE = 7, 1.702  # gpt-oss's
_LINEAR, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # gelu's


class Activated(NamedTuple):
    value: Values
    by_gate: Values  # its derivatives
    by_up: Values


def halves(activation: str, inputs: Values) -> tuple[Values, Values]:
    """Views of the gates and the ups. Without a gate, the ups are ones."""
    if activation not in GATED:
        return inputs, np.ones_like(inputs)
    width = inputs.shape[1] // 2
    return (inputs[:, ::2], inputs[:, 1::2]) if activation == "gpt_oss" else (inputs[:, :width], inputs[:, width:])


def activate(activation: str, inputs: Values) -> Activated:
    gate, up = halves(activation, inputs)
    if activation == "relu":
        return Activated(np.where(gate < 0, 0, gate), (gate > 0) * up, up)
    if activation == "swiglu":
        return _times_sigmoid(gate, gate, 1, up)
    if activation == "gpt_oss":
        low = np.minimum(gate, _LIMIT)
        value, by_gate, by_up = _times_sigmoid(low, _SLOPE * low, _SLOPE, np.clip(up, -_LIMIT, _LIMIT) + 1)
        return Activated(value, np.where(gate > _LIMIT, 0, by_gate), np.where(abs(up) > _LIMIT, 0, by_up))
    return _times_sigmoid(gate, _LINEAR * gate * (1 + _CUBIC * gate**2), _LINEAR * (1 + 3 * _CUBIC * gate**2), up)


def _times_sigmoid(x: Values, inner: Values, slope: Values | float, factor: Values) -> Activated:
    sig = 1 / (1 + np.exp(-inner))
    return Activated(x * sig * factor, (sig + x * sig * (1 - sig) * slope) * factor, x * sig)
