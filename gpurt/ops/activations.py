"""Activation functions in NumPy; see gpurt/activations.cuh."""

from __future__ import annotations

import math

import numpy as np

from gpurt.ops.operands import Values


def apply(activation: str | None, x: Values) -> Values:
    if activation == "relu":
        return np.where(x < 0, 0, x)
    if activation == "gelu":
        return np.asarray(x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))
    if activation == "silu":
        return np.asarray(x / (1 + np.exp(-x)))
    return x
