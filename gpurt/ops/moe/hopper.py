"""A layer on Hopper. Where it can, kernels_src/moe/hopper.cu gathers, multiplies and activates at once."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator

from gpurt import dtypes
from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops import hopper as family
from gpurt.ops import matrices
from gpurt.ops.factors import Factor
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.moe import layer
from gpurt.ops.moe.layer import FirstHalf, InThreePasses, Layer
from gpurt.ops.moe.problem import MoeOperands, MoeProblem
from gpurt.ops.moe.routing import Routing
from gpurt.ops.ragged_dot import hopper, hopper_kernels, sizes
from gpurt.ops.ragged_dot.hopper_kernels import Choice
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

NAME = "hopper"

_TALL = Choice("moe/hopper.cu", hopper_kernels.TALL.shape).changed(cluster=1)
_SHORT = Choice("moe/hopper.cu", hopper_kernels.SHORT.shape).changed(cluster=1)
_TOKENS = struct.Struct("QQQ")


def refusal(problem: MoeProblem) -> str | None:
    if reason := family.refusal(problem.device.info):
        return reason
    for name, product in zip(("w_up", "w_down"), layer.products(problem), strict=True):
        if reason := hopper.refusal(product):
            return f"{reason} (in the product whose rhs is {name})"
    return None


def default_variants(target: Target) -> list[Variant]:
    if family.refusal(target):
        return []
    bf16 = dtypes.BFLOAT16
    return [
        choice.variant(bf16, bf16, bf16, None, major, False).also(activation="swiglu")
        for choice in (_TALL, _SHORT)
        for major in ("k", "mn")
    ]


def _can_fuse(problem: MoeProblem) -> bool:
    """The loader copies whole chunks, and numbers them in 32 bits."""
    x = problem.x.data
    whole_chunks = matrices.is_chunked(x, 1) and not (x.shape[1] % 8 or problem.width % 8)
    fits_32_bits = x.shape[0] * x.strides[0] < 2**32 * CHUNK_BYTES
    return problem.w_up.data.dtype in family.WIDE_TYPES and whole_chunks and fits_32_bits


class _InOnePass:
    workspace_bytes = 0

    def __init__(self, problem: MoeProblem, product: RaggedProblem, choice: Choice) -> None:
        variant = choice.variant_for(product).also(activation=problem.activation)
        self._launch = hopper.Launcher(product, choice.shape, variant)
        self._hidden = (problem.pairs, problem.width), problem.dtype
        self.name = f"fused {choice.shape}"
        self.description = f"{self._launch.description}, gathering in its loader and activating in its epilogue"

    def __call__(self, operands: MoeOperands, route: Routing, stream: Stream) -> Array:
        x, hidden = operands.x.data, matrices.padded(stream, *self._hidden)
        tokens = _TOKENS.pack(x._ptr, route.tokens._ptr, max(x.strides[0], 0) // CHUNK_BYTES)
        product = RaggedOperands(Factor(x), operands.w_up, route.sizes, operands.bias_up)
        self._launch(tokens, product, sizes.for_kernel(route.sizes, stream)[1], hidden, stream)
        return hidden


def _first_halves(problem: MoeProblem, product: RaggedProblem) -> Iterator[FirstHalf]:
    if _can_fuse(problem):
        yield _InOnePass(problem, product, _SHORT if hopper_kernels.is_short(product) else _TALL)
    yield InThreePasses(problem, next(hopper.runners(product)))


def runners(problem: MoeProblem) -> Iterator[Layer]:
    up, down = layer.products(problem)
    for first, second in itertools.product(_first_halves(problem, up), itertools.islice(hopper.runners(down), 2)):
        yield Layer(problem, first, second)
