"""Small problems with known answers, by which a device is checked."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from gpurt.dtypes import DType
from gpurt.operands.checks import Values
from gpurt.operands.scaled import Scaled


class Example(NamedTuple):
    label: str
    arrays: dict[str, Values | Scaled]  # the op's operands on the host, by name
    expected: Values  # in float64
    tolerance: float  # as a share of the largest value
    flops: int
    options: Mapping[str, Any] = MappingProxyType({})


class Examples(NamedTuple):
    """What ``gpurt check`` and ``gpurt probe`` ask of an op."""

    to_check: Callable[[bool], list[Example]]  # given whether they must be small
    typical: Callable[[Any], dict[str, Any]]  # problems on a device, by label


def tolerance(out_type: DType, fp8_sums: bool = False) -> float:
    """One rounding of the largest value, and the error of summing: fp8 units keep fewer bits than float32."""
    rounding = {"bfloat16": 2**-8, "float16": 2**-11}.get(out_type.name, 0)
    return rounding + (1e-3 if fp8_sums else 1e-5)


def normal(dtype: DType, *shape: int) -> Values:
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype.numpy)
