"""Checks a mixture-of-experts layer's arguments, and describes it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpurt import dtypes, settings
from gpurt.dtypes import DType
from gpurt.layout import Ints
from gpurt.ops import limits, rescaling
from gpurt.ops.factors import Factor, FactorSpec
from gpurt.ops.moe import activations
from gpurt.ops.operands import (
    FLOATS,
    MAX_EXTENT,
    Operand,
    cached_checks,
    check_type,
    common_device,
    permits_tf32,
    present,
    product_type,
)
from gpurt.ops.outputs import ArrayOutput
from gpurt.ops.ragged_dot.sizes import uneven_shares
from gpurt.ops.scaled import Scaled, as_factor
from gpurt.ops.specs import Spec
from gpurt.runtime import arrays, importing
from gpurt.runtime.arrays import Array
from gpurt.runtime.devices import Device

_NAMES = (
    "x",
    "x's scale",
    "w_up",
    "w_up's scale",
    "w_down",
    "w_down's scale",
    "expert_ids",
    "weights",
    "bias_up",
    "bias_down",
)


class MoeOperands(NamedTuple):
    x: Factor
    w_up: Factor
    w_down: Factor
    expert_ids: Array
    weights: Array
    bias_up: Array | None
    bias_down: Array | None

    def arrays(self) -> dict[str, Array]:
        return present(_NAMES, (*self.x[:2], *self.w_up[:2], *self.w_down[:2], *self[3:]))


class MoeProblem(NamedTuple):
    device: Device
    x: FactorSpec
    w_up: FactorSpec
    w_down: FactorSpec
    expert_ids: Spec
    weights: Spec
    bias_up: Spec | None
    bias_down: Spec | None
    activation: str
    dtype: DType  # of the result, and of what passes between the products
    tf32: bool = False

    @property
    def experts(self) -> int:
        return self.w_up.data.shape[0]

    @property
    def pairs(self) -> int:
        """Of a token and one of its choices."""
        return math.prod(self.expert_ids.shape)

    @property
    def width(self) -> int:
        """Of an expert's hidden layer."""
        return self.w_down.data.shape[1]

    @property
    def unweighted_type(self) -> DType:
        """Of a product that the routing weights have yet to scale. float16 may lack the range for it."""
        return dtypes.FLOAT32 if self.dtype is dtypes.FLOAT16 else self.dtype

    @property
    def output(self) -> ArrayOutput:
        return ArrayOutput(self.x.data.shape, self.dtype)

    def options(self) -> dict[str, Any]:
        return {"activation": self.activation, "precision": "tf32" if self.tf32 else "highest"}

    def fixed(self) -> dict[str, Any]:
        biases = {"bias_up": self.bias_up and self.bias_up.dtype, "bias_down": self.bias_down and self.bias_down.dtype}
        return {"the device": self.device, "w_up's shape": self.w_up.data.shape, "the dtype": self.dtype, **biases}

    def bucket(self) -> object:
        return [each and each.bucket() for each in self[1:8]], self[8:]

    def operands(self, make: Callable[[Spec], Array]) -> MoeOperands:
        x, w_up, w_down = (factor.make(make) for factor in self[1:4])
        if x.data._type is dtypes.FLOAT16:  # or the result could overflow
            rescaling.rescale(x.data, x.data, None, x.data._stream(None), 1 / 32)
        shares = uneven_shares(max(self.experts, 1))
        ids = np.random.default_rng(0).choice(len(shares), self.expert_ids.shape, p=shares)
        biases = (make(spec) if spec else None for spec in (self.bias_up, self.bias_down))
        return MoeOperands(x, w_up, w_down, arrays.asarray(ids, device=self.device), make(self.weights), *biases)

    def __str__(self) -> str:
        route = f"{self.expert_ids.shape[1]} of {self.w_up}, {self.activation}, {self.w_down}"
        return f"{self.x} through {route} on {self.device}"


def describe(
    x: Operand | Scaled,
    w_up: Operand | Scaled,
    w_down: Operand | Scaled,
    expert_ids: Operand,
    weights: Operand,
    bias_up: Operand | None = None,
    bias_down: Operand | None = None,
    *,
    activation: str = "swiglu",
    precision: str = "highest",
) -> tuple[MoeProblem, MoeOperands]:
    operands = MoeOperands(
        as_factor(x, "moe: x"),
        as_factor(w_up, "moe: w_up"),
        as_factor(w_down, "moe: w_down"),
        importing.view(expert_ids, "moe: expert_ids"),
        importing.view(weights, "moe: weights"),
        None if bias_up is None else importing.view(bias_up, "moe: bias_up"),
        None if bias_down is None else importing.view(bias_down, "moe: bias_down"),
    )
    specs = *map(Factor.spec, operands[:3]), *[None if array is None else Spec.of(array) for array in operands[3:]]
    return _problem(common_device("moe", operands.arrays()), *specs, activation, precision), operands


@cached_checks
def _problem(device: Device, *arguments: Any) -> MoeProblem:
    x, w_up, w_down, ids, weights, bias_up, bias_down, activation, precision = arguments
    activation = settings.one_of(activation, activations.NAMES, "moe: activation")
    _check_experts(x.data.shape, w_up.data.shape, w_down.data.shape, activation)
    _check_routing(x.data.shape[0], ids, weights)
    hidden = (*ids.shape, max(w_up.data.shape[1:]))  # what lies between the products
    limits.check_elements("moe", x=x.data.shape, w_up=w_up.data.shape, **{"the layer's scratch": hidden})
    dtype = product_type("moe", {"x": x.data.dtype, "w_up": w_up.data.dtype}, FLOATS)
    check_type("moe: w_down", w_down.data.dtype, (dtype, *dtypes.FP8))
    for name, bias, matrices in (("bias_up", bias_up, w_up.data), ("bias_down", bias_down, w_down.data)):
        if bias and bias.shape != matrices.shape[::2]:
            raise ValueError(f"moe: {name} has shape {bias.shape}, and must be {matrices.shape[::2]}")
        if bias:
            check_type(f"moe: {name}", bias.dtype, FLOATS)
    tf32 = permits_tf32("moe", precision) and dtype is dtypes.FLOAT32
    return MoeProblem(device, x, w_up, w_down, ids, weights, bias_up, bias_down, activation, dtype, tf32)


def _check_experts(x: Ints, w_up: Ints, w_down: Ints, activation: str) -> None:
    gates = 2 if activation in activations.GATED else 1
    layouts = f"x [t, h], w_up [e, h, {'2i' if gates == 2 else 'i'}] and w_down [e, i, h]"
    if (len(x), len(w_up), len(w_down)) != (2, 3, 3) or (w_up, w_down[2]) != (
        (w_down[0], x[1], gates * w_down[1]),
        x[1],
    ):
        stored_transposed = len(x) == 2 and len(w_up) == 3 and w_up[2] == x[1] != w_up[1]
        hint = "; for weights stored [e, out, in], pass w_up.mT and w_down.mT" * stored_transposed
        raise ValueError(f"moe: x is {x}, w_up {w_up} and w_down {w_down}, but {activation} needs {layouts}{hint}")
    if w_up[0] > limits.MAX_GROUPS or max(*x, *w_up) > MAX_EXTENT:
        raise ValueError(
            f"moe: x is {x} and w_up {w_up}, but the limits are {limits.MAX_GROUPS:,} experts "
            f"and {MAX_EXTENT:,} an axis"
        )


def _check_routing(tokens: int, ids: Spec, weights: Spec) -> None:
    if ids.dtype.kind not in "iu":
        raise TypeError(f"moe: expert_ids holds {ids.dtype}, and must hold integers")
    check_type("moe: weights", weights.dtype, FLOATS)
    if len(ids.shape) != 2 or ids.shape[0] != tokens:
        raise ValueError(f"moe: expert_ids has shape {ids.shape}, and must be [t, choices] with t = {tokens}")
    if weights.shape != ids.shape:
        raise ValueError(f"moe: weights has shape {weights.shape}, but expert_ids has {ids.shape}")
    if math.prod(filter(None, ids.shape)) > MAX_EXTENT:
        raise ValueError(f"moe: expert_ids has shape {ids.shape}, but may hold at most {MAX_EXTENT:,} ids")
