"""Recognises the activation of a module of experts as one that ``moe`` has.

Models spell their gates in their own ``_apply_gate``, and gates that look alike differ in where they clamp. So the
method runs once on a symbol, and the formula that it builds must equal one of ours. Any other is left to the module.
"""

import functools
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from gpurt import private
from gpurt.ops.moe import activations
from gpurt.ops.moe.activations import Activation
from gpurt.torch.ops.moe import specialized

# These are full names, because a model may give its own class the same short name.
_CLASSES = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUTanh": "gelu",
    "transformers.activations.NewGELUActivation": "gelu",
    "torch.nn.modules.activation.ReLU": "relu",
    "transformers.activations.ReLUSquaredActivation": "relu2",
}
_FUNCTIONS = (functional.silu, "silu"), (functional.relu, "relu"), (torch.relu, "relu")
_TYPES = torch.bfloat16, torch.float16, torch.float32
_NOT_SETTINGS = ("act_fn", "dtype", "torch", "F")


class _Formula:
    """A symbolic tensor, held as the text of its factors. An operation that it lacks raises."""

    dtype: torch.dtype  # A subclass for each type sets it.

    def __init__(self, *factors: str) -> None:
        self.factors = sorted(factors)

    def __str__(self) -> str:
        return " * ".join(self.factors)

    def __mul__(self, other: Any) -> "_Formula":
        return type(self)(*self.factors, *(other.factors if isinstance(other, _Formula) else [_number(other)]))

    def __add__(self, other: Any) -> "_Formula":
        return type(self)(f"({self} + {_number(other)})")

    __rmul__, __radd__ = __mul__, __add__

    def __bool__(self) -> bool:
        raise TypeError("the gate depends on its input's values")

    def __getitem__(self, index: Any) -> "_Formula":
        return self.through(("even", "odd")[[(..., slice(start, None, 2)) for start in (None, 1)].index(index)])

    def __iter__(self) -> Any:
        raise TypeError("the gate iterates over its input")

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        return getattr(cls, function.__name__)(*args, **kwargs or {})

    def through(self, function: str) -> "_Formula":
        return type(self)(f"{function}({self})")

    def chunk(self, chunks: int, dim: int = 0) -> tuple["_Formula", "_Formula"]:
        if (chunks, dim) != (2, -1):
            raise ValueError("the gate does not split rows in halves")
        return self.through("first_half"), self.through("second_half")

    def clamp(self, min: Any = None, max: Any = None) -> "_Formula":
        return self.through(f"clamp[{'' if min is None else _number(min)}:{'' if max is None else _number(max)}]")

    def sigmoid(self) -> "_Formula":
        return self.through("sigmoid")

    def silu(self, inplace: bool = False) -> "_Formula":
        return self.through("silu in place" if inplace else "silu")

    def float(self) -> "_Formula":
        return self  # The kernels activate in float32 too.

    def to(self, dtype: Any) -> "_Formula":
        return self if dtype in (self.dtype, torch.float32) else self.through("cast")


class _StandIn(types.SimpleNamespace):
    """Stands for the module. ``getattr`` and ``hasattr`` must not take what it lacks to be absent from that."""

    def __getattr__(self, name: str) -> Any:
        raise TypeError(f"the gate reads {name}")


def fused_activation(module: Any) -> Activation | None:
    """The module's activation, if it is one that ``moe`` has."""
    act_fn = getattr(module, "act_fn", None)
    function = _CLASSES.get(full_name(type(act_fn)))
    for candidate, name in _FUNCTIONS:
        if act_fn is candidate:
            function = name
    if not module.has_gate:
        return None if function == "silu" else function
    kind = type(module)
    if private.has_own_gate(module):
        return None
    # The gate's numbers are read here, so that torch.compile guards on them.
    values = [(name, specialized(getattr(module, name, ()))) for name in _names_in_gate(kind)]
    settings = tuple([(name, value) for name, value in values if value is None or isinstance(value, (int, float))])
    found: Activation | None = _recognised_in(kind, function, settings)
    return found


def full_name(thing: Any) -> str:
    return f"{getattr(thing, '__module__', '')}.{getattr(thing, '__qualname__', '')}"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _names_in_gate(kind: Any) -> tuple[str, ...]:
    return _attribute_names(private.gate_of(kind))


@functools.cache
def _attribute_names(gate: Any) -> tuple[str, ...]:
    """Leave out the methods of tensors, because a module is slow to say that it lacks an attribute."""
    names = getattr(getattr(gate, "__code__", None), "co_names", ())
    return tuple([name for name in names if not hasattr(_Formula, name) and name not in _NOT_SETTINGS])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _recognised_in(kind: Any, function: str | None, settings: tuple[tuple[str, Any], ...]) -> Activation | None:
    return _recognised(private.gate_of(kind), function, settings)


@functools.lru_cache(maxsize=256)
def _recognised(
    gate: Callable[..., Any], function: str | None, settings: tuple[tuple[str, Any], ...]
) -> Activation | None:
    """The gate sees only these ``settings`` and its ``act_fn``, so nothing else of the module can change the answer."""
    module = _StandIn(**dict(settings), act_fn=lambda x: x.through(function or "unknown"))
    try:
        inputs = (type("Input", (_Formula,), {"dtype": dtype})("x") for dtype in _TYPES)
        (formula,) = {str(gate(module, x)) for x in inputs}  # It must be the same for every type.
        clamp = re.search(r"clamp\[:(.*?)\]", formula)
        return _formulas(float(clamp[1]) if clamp else 1).get(formula)
    except Exception:  # The gate does something that no formula of ours does, or its limit is one that moe refuses.
        return None


def _formulas(limit: float) -> dict[str, Activation]:
    """The gated activations of ``moe``, by their formulas."""
    x = _Formula("x")
    (gate, up), low = x.chunk(2, -1), x[..., ::2].clamp(max=7)
    return {
        str(gate.silu() * up): "swiglu",
        str(gate.through("gelu") * up): "geglu",
        str(gate.clamp(max=limit).silu() * up.clamp(-limit, limit)): activations.checked(("swiglu", limit)),
        str(low * (1.702 * low).sigmoid() * (x[..., 1::2].clamp(-7, 7) + 1)): "gpt_oss",
    }


def _number(value: Any) -> str:
    if not isinstance(value, int | float):  # A tensor could change, or need a gradient.
        raise TypeError("the gate has an operand that is not a number")
    return repr(float(value))
