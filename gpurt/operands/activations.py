"""The activations that conv3d and the norms apply to their results; see gpurt/activations.cuh."""

import numbers
from typing import Any, TypeAlias

import numpy as np

from gpurt import settings

Activation: TypeAlias = str | tuple[str, float] | None

_NAMES, _LEAKY, _USUAL_SLOPE = ("relu", "gelu", "silu", "leaky_relu"), "leaky_relu", 0.01
_LARGEST_SLOPE = float(np.finfo(np.float32).max)


def checked(op: str, given: Any) -> Activation:
    """The same in lower case. A leaky ReLU is then always a pair, with its slope."""
    if given is None:
        return None
    if not isinstance(given, tuple | list):
        name = settings.one_of(given, _NAMES, f"{op}: activation")
        return (name, _USUAL_SLOPE) if name == _LEAKY else name
    if len(given) != 2 or not isinstance(given[0], str) or given[0].lower() != _LEAKY:
        raise ValueError(f'{op}: activation is {given!r}; the only pair is ("{_LEAKY}", slope)')
    if not isinstance(slope := given[1], numbers.Real) or isinstance(slope, bool):
        raise TypeError(f"{op}: the slope of {_LEAKY} must be a number, not {type(slope).__name__}")
    if not abs(float(slope)) <= _LARGEST_SLOPE:
        raise ValueError(f"{op}: the slope of {_LEAKY} is {slope}, and must be finite in float32")
    return _LEAKY, float(slope) or 0.0  # As a key, -0.0 would pass for 0.0.


def defines(activation: Activation) -> dict[str, str]:
    """The defines that select this activation in a kernel."""
    if isinstance(activation, tuple):
        return {"activation": activation[0], "slope": repr(activation[1])}
    return {"activation": activation or "none"}
