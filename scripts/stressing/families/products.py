"""ragged_dot and matmul. Quantized weights are stored [n, k], which is how the fast kernels read them."""

from functools import partial

import numpy as np

import gpurt as rt
from stressing import references
from stressing.family import (
    BLOCK,
    FP8_TOKENS,
    GROUPS,
    WEIGHT_FORMATS,
    Family,
    Generator,
    group_sizes,
    integers,
    on_cudnn,
    quantized,
)
from stressing.references import Values

_WIDTH, _DEPTH = 64, 2 * BLOCK


def _ragged(rng: Generator, size: int) -> list[Values]:
    return [*integers(rng, (100 + size, _WIDTH), (GROUPS, _WIDTH, _WIDTH)), group_sizes(rng, 100 + size)]


def _ragged_gradient(rng: Generator, size: int) -> list[Values]:
    return [*integers(rng, *[(100 + size, _WIDTH)] * 2), group_sizes(rng, 100 + size)]


def _experts(rng: Generator, size: int) -> list[Values]:
    rows = 20 + size + 400 * (size % 4 == 2)  # Short groups and tall ones take different kernels.
    return [*integers(rng, (rows, _DEPTH), (GROUPS, BLOCK, _DEPTH)), group_sizes(rng, rows)]


_EXPERTS = Family(
    _experts,
    lambda lhs, w, sizes, **options: rt.ragged_dot(lhs, w.mT, sizes, **options),
    lambda lhs, w, sizes: references.ragged_dot(lhs, w.mT, sizes),
    2,
)
_LINEAR = Family(
    lambda rng, size: integers(rng, (size, _DEPTH), (BLOCK, _DEPTH)),
    lambda a, w: rt.matmul(a, w.mT),
    lambda a, w: references.matmul(a, w.mT),
    2,
)
_BOTH_IN_FP8 = {0: FP8_TOKENS, 1: WEIGHT_FORMATS["fp8_weights"]}

FAMILIES = {
    "ragged_dot": Family(_ragged, rt.ragged_dot, references.ragged_dot, 8),
    "ragged_dot_bias": Family(
        lambda rng, size: [*_ragged(rng, size), *integers(rng, (GROUPS, _WIDTH))],
        lambda lhs, rhs, sizes, bias: rt.ragged_dot(
            lhs, rhs, sizes, bias=bias, out_dtype="float32", out=rt.empty(lhs.shape, "float32", lhs.device)
        ),
        references.ragged_dot,
        2,
    ),
    "ragged_dot_expand": Family(
        _ragged, partial(rt.ragged_dot, impl="expand"), references.ragged_dot, 1, most_shapes=2
    ),
    "ragged_dot_cudnn": on_cudnn(_EXPERTS),
    "ragged_dot_fp8": quantized(_EXPERTS, _BOTH_IN_FP8),
    **{f"ragged_dot_{name}": quantized(_EXPERTS, {1: each}) for name, each in WEIGHT_FORMATS.items()},
    "ragged_gradient": Family(
        _ragged_gradient, lambda lhs, rhs, sizes: rt.ragged_dot(lhs.T, rhs, sizes), references.ragged_gradient, 4
    ),
    "matmul": Family(
        lambda rng, size: integers(rng, (1 + size, _WIDTH), (_WIDTH, _WIDTH), (_WIDTH,)),
        lambda a, b, bias: rt.matmul(a, b, bias=bias),
        references.matmul,
        6,
    ),
    "matmul_epilogue": Family(
        lambda rng, size: integers(rng, (2, 1 + size, _WIDTH), (2, _WIDTH, _WIDTH), (2, 1 + size, _WIDTH)),
        lambda a, b, c: rt.matmul(a, b, c=c, alpha=0.5, beta=2, activation="relu"),
        lambda a, b, c: [np.maximum(a @ b / 2 + 2 * c, 0)],
        2,
    ),
    "matmul_fp8": quantized(_LINEAR, _BOTH_IN_FP8),
    **{f"matmul_{name}": quantized(_LINEAR, {1: each}) for name, each in WEIGHT_FORMATS.items()},
}
