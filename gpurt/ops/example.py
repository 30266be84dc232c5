"""Small problems with known answers, by which a device is checked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpurt.dtypes import DType


class Example(NamedTuple):
    label: str
    arrays: dict[str, np.ndarray[Any, Any]]  # the op's operands, by name
    expected: np.ndarray[Any, Any]  # in float64
    out_type: DType
    flops: int


class Examples(NamedTuple):
    """What ``gpurt check`` and ``gpurt probe`` ask of an op."""

    to_check: Callable[[bool], list[Example]]  # given whether they must be small
    typical: Callable[[Any], dict[str, Any]]  # problems on a device, by label
