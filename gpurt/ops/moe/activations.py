"""An expert's activation, as callers name it; see kernels_src/moe/activation.cuh."""

import numbers
from typing import Any, TypeAlias

from gpurt import settings

Activation: TypeAlias = str | tuple[str, float]  # A pair is ("swiglu", limit).

_GATED = ("swiglu", "geglu", "gpt_oss")
_NAMES = (*_GATED, "gelu", "relu", "relu2")
_LEAST_LIMIT, _MOST_LIMIT = 2.0**-126, (2 - 2.0**-23) * 2.0**127  # float32's normal range


def checked(given: Any) -> Activation:
    """The same activation in lower case, with any limit as a float."""
    if not isinstance(given, tuple | list):
        return settings.one_of(given, _NAMES, "moe: activation")
    if len(given) != 2 or not isinstance(given[0], str) or given[0].strip().lower() != "swiglu":
        raise ValueError(f'moe: activation is {given!r}; the only pair is ("swiglu", limit)')
    limit = given[1]
    if not isinstance(limit, numbers.Real) or isinstance(limit, bool):
        raise TypeError(f'moe: the limit of swiglu must be a number, not {limit!r}; for no limit, pass "swiglu"')
    if not _LEAST_LIMIT <= (limit if isinstance(limit, int) else float(limit)) <= _MOST_LIMIT:
        raise ValueError(f"moe: the limit of swiglu is {limit}, and must be positive and finite in float32")
    return "swiglu", float(limit)


def name(activation: Activation) -> str:
    return activation if isinstance(activation, str) else activation[0]


def is_gated(activation: Activation) -> bool:
    return name(activation) in _GATED


def defines(activation: Activation) -> dict[str, str]:
    """The keywords of ``Variant.also`` that select it."""
    if isinstance(activation, str):
        return {"activation": activation}
    return {"activation": "clamped_swiglu", "limit": repr(activation[1])}
