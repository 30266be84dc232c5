"""Checks a mixture-of-experts layer's arguments, and describes it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpurt import dtypes
from gpurt.dispatch.dry_runs import Address
from gpurt.dtypes import DType
from gpurt.layout import Ints
from gpurt.operands import ArrayOutput, Factor, FactorSpec, Operand, Scaled, Spec, as_factor, checks, limits, rescaling
from gpurt.ops.moe import activations
from gpurt.ops.moe.activations import Activation
from gpurt.ops.ragged_dot.sizes import uneven_shares
from gpurt.runtime import Device, View, importing
from gpurt.runtime.arrays.array import asarray


class MoeOperands(NamedTuple):
    x: Factor
    w_up: Factor
    w_down: Factor
    expert_ids: View
    weights: View
    bias_up: View | None
    bias_down: View | None

    def arrays(self) -> dict[str, View]:
        names = ("x", "x's scale", "w_up", "w_up's scale", "w_down", "w_down's scale", *self._fields[3:])
        return checks.present(names, (*self.x[:2], *self.w_up[:2], *self.w_down[:2], *self[3:]))


class MoeProblem(NamedTuple):
    device: Device
    x: FactorSpec
    w_up: FactorSpec
    w_down: FactorSpec
    expert_ids: Spec
    weights: Spec
    bias_up: Spec | None
    bias_down: Spec | None
    activation: Activation
    dtype: DType  # of the result, and of what passes between the products
    tf32: bool = False

    @property
    def experts(self) -> int:
        return self.w_up.shape[0]

    @property
    def pairs(self) -> int:
        """The number of (token, choice) pairs."""
        return math.prod(self.expert_ids.shape)

    @property
    def width(self) -> int:
        """The size of an expert's hidden layer."""
        return self.w_down.shape[1]

    @property
    def unweighted_type(self) -> DType:
        """The type of a product that the routing weights have yet to scale. float16 may lack the range for it."""
        return dtypes.FLOAT32 if self.dtype is dtypes.FLOAT16 else self.dtype

    @property
    def output(self) -> ArrayOutput:
        return ArrayOutput(self.x.data.shape, self.dtype)

    @property
    def kept(self) -> ArrayOutput:
        """The first product, with a row for each slot. The rows that skipped ids leave at its end are not written."""
        return ArrayOutput((self.pairs, self.w_up.shape[2]), self.dtype)

    def options(self) -> dict[str, Any]:
        return {"activation": self.activation, "precision": "tf32" if self.tf32 else "highest"}

    def fixed(self) -> dict[str, Any]:
        biases = {"bias_up": self.bias_up and self.bias_up.dtype, "bias_down": self.bias_down and self.bias_down.dtype}
        return {"the device": self.device, "w_up's shape": self.w_up.shape, "the dtype": self.dtype, **biases}

    def bucket(self) -> object:
        return [each and each.bucket() for each in self[1:8]], self[8:]

    def operands(self, make: Callable[[Spec], View]) -> MoeOperands:
        x, w_up, w_down = (factor.make(make) for factor in self[1:4])
        if isinstance(x.data.address, Address):  # A dry run has no memory to fill.
            ids = make(self.expert_ids)
        else:
            shares = uneven_shares(self.experts or 1)
            drawn = np.random.default_rng(0).choice(len(shares), self.expert_ids.shape, p=shares)
            ids = asarray(drawn, device=self.device).internal
            if x.data.dtype is dtypes.FLOAT16:  # Larger values could overflow.
                rescaling.rescale(x.data, x.data, None, self.device.internal.default_stream, 1 / 32)
        biases = (make(spec) if spec else None for spec in (self.bias_up, self.bias_down))
        return MoeOperands(x, w_up, w_down, ids, make(self.weights), *biases)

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
    activation: Activation = "swiglu",
    precision: str = "highest",
) -> tuple[MoeProblem, MoeOperands]:
    factors = as_factor(x, "moe: x"), as_factor(w_up, "moe: w_up"), as_factor(w_down, "moe: w_down")
    routing = importing.view(expert_ids, "moe: expert_ids"), importing.view(weights, "moe: weights")
    bias_up = None if bias_up is None else importing.view(bias_up, "moe: bias_up")
    bias_down = None if bias_down is None else importing.view(bias_down, "moe: bias_down")
    operands = MoeOperands(*factors, *routing, bias_up, bias_down)
    device = checks.common_device("moe", operands.arrays())
    x, w_up, w_down = factors
    activation = activations.checked(activation)
    _check_experts(x.shape, w_up.shape, w_down.shape, activation)
    _check_routing(x.shape[0], *routing)
    hidden = (*operands.expert_ids.shape, max(w_up.shape[1:]))  # what lies between the products
    limits.check_elements("moe", x=x.shape, w_up=w_up.shape, **{"the layer's scratch": hidden})
    dtype = checks.product_type("moe", {"x": x.data.dtype, "w_up": w_up.data.dtype}, checks.FLOATS)
    checks.check_type("moe: x", x.data.dtype, (dtype, *dtypes.FP8))
    checks.check_type("moe: w_down", w_down.data.dtype, (dtype, *dtypes.QUANTIZED))
    for name, bias, matrices in (("bias_up", bias_up, w_up), ("bias_down", bias_down, w_down)):
        if bias and bias.shape != matrices.shape[::2]:
            raise ValueError(f"moe: {name} has shape {bias.shape}, and must be {matrices.shape[::2]}")
        if bias:
            checks.check_type(f"moe: {name}", bias.dtype, checks.FLOATS)
    tf32 = checks.permits_tf32("moe", precision) and dtype is dtypes.FLOAT32
    specs = *map(Factor.spec, factors), *(array and Spec.of(array) for array in operands[3:])
    return MoeProblem._make((device, *specs, activation, dtype, tf32)), operands


def _check_experts(x: Ints, w_up: Ints, w_down: Ints, activation: Activation) -> None:
    gates = 2 if activations.is_gated(activation) else 1
    has_ranks = (len(x), len(w_up), len(w_down)) == (2, 3, 3)
    if not has_ranks or w_down[2] != x[1] or w_up != (w_down[0], x[1], gates * w_down[1]):
        layouts = f"x [t, h], w_up [e, h, {'2i' if gates == 2 else 'i'}] and w_down [e, i, h]"
        stored_transposed = len(x) == 2 and len(w_up) == 3 and w_up[2] == x[1] != w_up[1]
        hint = "; for weights stored [e, out, in], pass w_up.mT and w_down.mT" * stored_transposed
        raise ValueError(f"moe: x is {x}, w_up {w_up} and w_down {w_down}, but {activation} needs {layouts}{hint}")
    if w_up[0] > limits.MAX_GROUPS or limits.exceeds(*x, *w_up):
        most = f"{limits.MAX_GROUPS:,} experts and {limits.MAX_EXTENT:,} an axis"
        raise ValueError(f"moe: x is {x} and w_up {w_up}, but the limits are {most}")


def _check_routing(tokens: int, ids: View, weights: View) -> None:
    if ids.dtype.kind not in "iu":
        raise TypeError(f"moe: expert_ids holds {ids.dtype}, and must hold integers")
    checks.check_type("moe: weights", weights.dtype, checks.FLOATS)
    if len(ids.shape) != 2 or ids.shape[0] != tokens:
        raise ValueError(f"moe: expert_ids has shape {ids.shape}, and must be [t, choices] with t = {tokens}")
    if weights.shape != ids.shape:
        raise ValueError(f"moe: weights has shape {weights.shape}, but expert_ids has {ids.shape}")
    if math.prod(filter(None, ids.shape)) > limits.MAX_EXTENT:
        raise ValueError(f"moe: expert_ids has shape {ids.shape}, but may hold at most {limits.MAX_EXTENT:,} ids")
