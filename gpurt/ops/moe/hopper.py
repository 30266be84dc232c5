"""A layer on Hopper. Where it can, kernels_src/moe/hopper.cu gathers, multiplies and activates at once."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gpurt import dtypes, symbols
from gpurt.backends.protocol import Target
from gpurt.dispatch import Runner
from gpurt.families import hopper
from gpurt.jit.build import Variant
from gpurt.operands import CHUNK_BYTES, staging
from gpurt.ops.moe import gradients, layer
from gpurt.ops.moe.layer import Layer, MoeImplementation
from gpurt.ops.moe.problem import MoeOperands, MoeProblem
from gpurt.ops.moe.routing import Routing
from gpurt.ops.ragged_dot import hopper as ragged
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.runtime import Queue, View


class _Tokens(NamedTuple):
    x: View
    of_slot: View
    row_chunks: int


_TALL = ragged.TiledKernel("moe/hopper.cu", ragged.kernel_arguments(_Tokens), ragged.TALL.shape).changed(cluster=1)
_SHORT = _TALL._replace(shape=ragged.SHORT.shape)


def _refusal(problem: MoeProblem) -> str | None:
    if reason := hopper.refusal(problem.device.info):
        return reason
    for name, product in zip(("w_up", "w_down"), layer.products(problem), strict=True):
        if reason := ragged.HOPPER.refusal(product):
            return f"{reason} (in the product whose rhs is {name})"
    return None


def _default_variants(target: Target) -> list[Variant]:
    bf16, kernels = dtypes.BFLOAT16, () if hopper.refusal(target) else (_TALL, _SHORT)
    variants = (each.variant(bf16, bf16, bf16, None, major, False) for each in kernels for major in ("k", "mn"))
    return [each.also(activation="swiglu") for each in variants]


def _can_fuse(problem: MoeProblem) -> bool:
    """The loader copies whole chunks, and numbers them in 32 bits."""
    x = problem.x.data
    whole_chunks = x.is_chunked(1) and not (x.shape[1] % 8 or problem.width % 8)
    fits_32_bits = x.shape[0] * x.strides[0] < 2**32 * CHUNK_BYTES
    return problem.w_up.data.dtype in hopper.WIDE_TYPES and whole_chunks and fits_32_bits


class _FusedLayer(Layer):
    FIRST_HALF = "{}, gathering in its loader and activating in its epilogue"

    def __init__(self, problem: MoeProblem, up: RaggedProblem, second: Runner[RaggedOperands]) -> None:
        self._fused = ragged.TiledRunner(up, _SHORT if ragged.is_short(up) else _TALL, activation=problem.activation)
        super().__init__(problem, self._fused, second)
        self.name = f"fused {self.name}"

    def first_half(self, operands: MoeOperands, route: Routing, stream: Queue) -> View:
        problem, x = self.problem, operands.x
        hidden = staging.padded(stream, (problem.pairs, problem.width), problem.dtype)
        tokens = _Tokens(x.data, route.tokens, symbols.maximum(x.data.strides[0], 0) // CHUNK_BYTES)
        self._fused.launch(tokens, RaggedOperands(x, operands.w_up, route.sizes, operands.bias_up), hidden, stream)
        return hidden


def _runners(problem: MoeProblem) -> Iterator[Layer]:
    (up, down), products = layer.products(problem), ragged.HOPPER.runners
    if _can_fuse(problem):
        yield from (_FusedLayer(problem, up, second) for second in itertools.islice(products(down), 2))
    yield from (Layer(problem, next(iter(products(up))), second) for second in itertools.islice(products(down), 2))


# The backward pass may have a product that only the portable ragged dot serves.
HOPPER = MoeImplementation(
    "hopper", _runners, _refusal, _default_variants, backward=functools.partial(gradients.compute, "fused")
)
