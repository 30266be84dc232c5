"""The MoE layer and its backward pass. Weights are stored [experts, out, in], as the few-token kernels need."""

from collections.abc import Callable
from typing import Any

import numpy as np

import gpurt as rt
from gpurt.ops.moe.backward import moe_backward, moe_forward
from stressing import references
from stressing.family import (
    BLOCK,
    FP8_TOKENS,
    GROUPS,
    WEIGHT_FORMATS,
    Family,
    Generator,
    fractions,
    integers,
    quantized,
)
from stressing.references import Values

_WIDTH = 64
_CLAMPED = "swiglu", references.LIMIT
_DEFINITIONS = {
    "swiglu": references.swiglu,
    _CLAMPED: references.clamped_swiglu,
    "gpt_oss": references.gpt_oss,
    "relu2": references.relu2,
}


def _operands(rng: Generator, tokens: int, width: int, activation: Any) -> list[Values]:
    """An id of -1 is skipped. Only gpt_oss has biases."""
    first = width if activation == "relu2" else 2 * width
    floats = fractions(rng, (tokens, width), (GROUPS, first, width), (GROUPS, width, width), most=3)
    biases = integers(rng, (GROUPS, first), (GROUPS, width), most=5) if activation == "gpt_oss" else []
    return [*floats, rng.integers(-1, GROUPS, (tokens, 2)), rng.random((tokens, 2), np.float32), *biases]


def _layer(
    activation: Any = "swiglu", width: int = _WIDTH, tokens: Callable[[int], int] = lambda size: 50 + size
) -> Family:
    def call(x: Any, w_up: Any, w_down: Any, ids: rt.Array, weights: rt.Array, *biases: rt.Array) -> rt.Array:
        bias_up, bias_down = biases or (None, None)
        return rt.moe(x, w_up.mT, w_down.mT, ids, weights, activation=activation, bias_up=bias_up, bias_down=bias_down)

    def reference(x: Values, w_up: Values, w_down: Values, *others: Values) -> list[Values]:
        return references.moe(x, w_up.mT, w_down.mT, *others, activation=_DEFINITIONS[activation])

    return Family(lambda rng, size: _operands(rng, tokens(size), width, activation), call, reference, 2, 0.02)


def _training(activation: Any, keeps: bool) -> Family:
    def operands(rng: Generator, size: int) -> list[Values]:
        return [*fractions(rng, (50 + size, _WIDTH)), *_operands(rng, 50 + size, _WIDTH, activation)]

    def call(d_out: rt.Array, x: rt.Array, w_up: rt.Array, w_down: rt.Array, *routing: rt.Array) -> list[rt.Array]:
        layer = x, w_up.mT, w_down.mT, *routing
        results, kept = [], None
        if keeps:
            *results, kept = moe_forward(*layer, activation=activation)
        return [*results, *moe_backward(d_out, *layer, activation=activation, kept=kept).values()]

    def reference(d_out: Values, x: Values, w_up: Values, w_down: Values, *routing: Values) -> list[Values]:
        layer, definition = (x, w_up.mT, w_down.mT, *routing), _DEFINITIONS[activation]
        results = references.moe(*layer, activation=definition) if keeps else []
        return [*results, *references.moe_backward(d_out, *layer, activation=definition)]

    return Family(operands, call, reference, 1, 0.03)


def _few_tokens(activation: Any, width: int, most: int) -> Family:
    """On Hopper, up to four tokens have kernels of their own, or up to two if the weights are quantized."""
    return _layer(activation, width, tokens=lambda size: size)._replace(tolerance=0.03, most_shapes=most)


_FP8 = WEIGHT_FORMATS["fp8_weights"]

FAMILIES = {
    "moe": _layer()._replace(share=4),
    "moe_relu2": _layer("relu2"),
    "moe_clamped": _layer(_CLAMPED),
    "moe_few_tokens": _few_tokens("swiglu", _WIDTH, most=4),
    # The kernels quantize the hidden layer too, and the reference does not.
    "moe_fp8": quantized(_layer(width=BLOCK), {0: FP8_TOKENS, 1: _FP8, 2: _FP8})._replace(tolerance=0.1),
    "moe_backward": _training("relu2", keeps=False),
    "moe_kept": _training(_CLAMPED, keeps=True),
}
for _name, _format in WEIGHT_FORMATS.items():
    _activation = "swiglu" if _format is _FP8 else "gpt_oss"
    FAMILIES[f"moe_{_name}"] = quantized(_layer(_activation, BLOCK), {1: _format, 2: _format})
    FAMILIES[f"moe_few_tokens_{_name}"] = quantized(_few_tokens(_activation, BLOCK, most=2), {1: _format, 2: _format})
