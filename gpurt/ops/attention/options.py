"""Checks attention's options other than its arrays."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from gpurt import settings, symbols
from gpurt.layout import as_float, as_int
from gpurt.operands import MAX_EXTENT


class Options(NamedTuple):
    causal: Any
    scale: Any
    window: Any
    dropout: Any

    @property
    def from_end(self) -> bool:
        """Whether the diagonal ends at the last query and key. Otherwise it starts at the first."""
        return bool(self.causal == "bottom_right")

    @property
    def band(self) -> tuple[int | None, int | None]:
        """The keys that a query sees to the left of the diagonal and to its right. None is all."""
        left, right = self.window or (None, None)
        return left, 0 if self.causal else right

    def checked(self, op: str, head: int) -> Self:
        causal, scale, window, dropout = self
        if isinstance(causal, str):
            corner = settings.one_of(causal, ("top_left", "bottom_right"), f"{op}: causal")
            causal = True if corner == "top_left" else corner
        elif not isinstance(causal, int | np.bool_) or causal not in (True, False):
            raise ValueError(f'{op}: causal is {causal!r}; use False, True or "bottom_right"')
        scale = 1 / math.sqrt(head or 1) if scale is None else symbols.apply(_as_float, scale, f"{op}: scale")
        if not 0 <= (dropout := symbols.apply(_as_float, dropout, f"{op}: dropout")) < 1:
            raise ValueError(f"{op}: dropout is {dropout}, and must be at least 0 and less than 1")
        return self._make((causal if isinstance(causal, str) else bool(causal), scale, _window(op, window), dropout))


def _as_float(value: Any, what: str) -> float:
    if not abs(as_float(value, what)) < 1e38:
        raise ValueError(f"{what} is {value}, and must be finite in float32")
    return float(value)


def _window(op: str, window: Any) -> tuple[int | None, ...] | None:
    if window is None:
        return None
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    sides = [None if side is None else as_int(side, f"{op}: window") for side in window] if is_pair else []
    if not is_pair or any(side is not None and side < 0 for side in sides):
        raise ValueError(f"{op}: window is {window}; use (left, right), each a number of keys or None for all")
    return tuple([None if side is None or side >= MAX_EXTENT else side for side in sides])
