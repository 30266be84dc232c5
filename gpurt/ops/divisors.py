"""Division by a multiplication and a shift; see gpurt/divisor.cuh."""

from __future__ import annotations

import struct
from typing import NamedTuple

from gpurt.layout import ceil_div

_DIVISOR = struct.Struct("III")


class Divisor(NamedTuple):
    """``number * multiplier >> shift`` is ``number // value`` for every number below 2^31."""

    value: int
    multiplier: int
    shift: int

    @classmethod
    def of(cls, value: int) -> Divisor:
        # The multiplier errs by less than value / 2^shift, so the product errs by less than one value's share of 1.
        shift = 31 + (value - 1).bit_length()
        return cls(value, ceil_div(1 << shift, value), shift)

    def pack(self) -> bytes:
        return _DIVISOR.pack(*self)


def pack(*values: int) -> bytes:
    return b"".join(Divisor.of(value).pack() for value in values)
