"""Makes the norms' examples."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.dispatch.examples import Example, normal, tolerance
from gpurt.dtypes import DType
from gpurt.families.norms import reference
from gpurt.families.norms.problem import NormOperands, NormProblem
from gpurt.layout import Ints
from gpurt.operands import Spec
from gpurt.runtime import Device

_FLOPS = 10  # for each element, roughly


def example(
    describe: Callable[..., tuple[NormProblem, NormOperands]],
    label: str,
    dtype: DType,
    shapes: dict[str, Ints],
    **options: Any,
) -> Example:
    arrays: dict[str, Any] = {name: normal(dtype, *shape) for name, shape in shapes.items()}
    problem, _ = describe(**arrays, **options)
    x, *others = (arrays[name].astype(np.float64) if name in arrays else None for name in NormOperands._fields[:5])
    assert x is not None
    expected = reference.forward(problem, x, *others)[0]
    return Example(f"{label}, {dtype}", arrays, expected, tolerance(dtype), _FLOPS * x.size, options)


def typical(device: Device, shape: Ints, **own_options: Any) -> dict[str, NormProblem]:
    """A typical problem, with its channels last and no operand but x."""
    specs = Spec.dense(shape, dtypes.BFLOAT16), *[None] * (len(NormOperands._fields) - 1)
    options = 1e-5, "silu", dtypes.BFLOAT16, False, tuple(own_options.items())
    return {"bfloat16": NormProblem(device, specs, len(shape) - 1, own_options.get("groups"), *options)}
