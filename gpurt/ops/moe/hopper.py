"""A layer on Hopper. Where it can, one kernel gathers, multiplies, activates and, for fp8, quantizes."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gpurt import dtypes, symbols
from gpurt.backends.protocol import Target
from gpurt.dispatch import Runner
from gpurt.families import hopper
from gpurt.families.structs import Matrix, Scales
from gpurt.jit.build import Variant
from gpurt.operands import BLOCK, CHUNK_BYTES, Factor, Spec, outputs, staging
from gpurt.ops.moe import activations, gradients, layer, rows
from gpurt.ops.moe.layer import Layer, MoeImplementation
from gpurt.ops.moe.problem import MoeOperands, MoeProblem
from gpurt.ops.moe.routing import Routing
from gpurt.ops.ragged_dot import conversions, hopper as ragged
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.runtime import Queue, View


class _Tokens(NamedTuple):
    x: View
    of_slot: View
    row_chunks: int


_FUSED = functools.partial(ragged.TiledKernel, "moe/hopper.cu", ragged.kernel_arguments(_Tokens, scales=Scales))
_KEEPING_ARGUMENTS = ragged.kernel_arguments(_Tokens, kept=Matrix, scales=Scales)
_FUSED_BLOCKS = ragged.TiledKernel(
    "moe/hopper_blocks.cu",
    ragged.kernel_arguments(_Tokens, scaling=ragged.Scaling, out_scales=Matrix),
    ragged.BLOCKS.shape._replace(columns=256, stages=4),
)


def _fused_kernel(unfused: ragged.TiledKernel) -> ragged.TiledKernel:
    """Each block gathers its own tokens, so a cluster would share nothing."""
    return _FUSED(unfused.shape._replace(cluster=1))


def _refusal(problem: MoeProblem) -> str | None:
    if reason := hopper.refusal(problem.device.info):
        return reason
    for name, product in zip(("w_up", "w_down"), layer.products(problem), strict=True):
        if reason := ragged.HOPPER.refusal(product):
            return f"{reason} (in the product whose rhs is {name})"
    return None


def _default_variants(target: Target) -> list[Variant]:
    if hopper.refusal(target):
        return []
    bf16, fp8, kernels = dtypes.BFLOAT16, dtypes.E4M3FN, map(_fused_kernel, (ragged.TALL, ragged.SHORT))
    variants = [each.variant(bf16, bf16, bf16, None, major, False) for each in kernels for major in ("k", "mn")]
    variants.append(_FUSED_BLOCKS.variant(fp8, fp8, fp8, None, "k", True))
    return [each.also(activation="swiglu") for each in variants]


def _can_gather(problem: MoeProblem) -> bool:
    """The loader copies whole chunks, and numbers them in 32 bits."""
    x = problem.x.data
    whole_chunks = x.is_chunked(1) and not (x.shape[1] * x.dtype.itemsize % CHUNK_BYTES or problem.width % 8)
    return whole_chunks and x.shape[0] * x.strides[0] < 2**32 * CHUNK_BYTES


def _can_quantize(problem: MoeProblem, up: RaggedProblem) -> bool:
    """A tile must hold the gates and the ups of one block of activations."""
    is_in_halves = activations.name(problem.activation) in ("swiglu", "geglu") and problem.width % BLOCK == 0
    is_native = problem.w_up.data.dtype in dtypes.FP8 and not ragged.differs_by_column(up)
    return is_in_halves and is_native and layer.quantized_hidden(problem) is not None


def _tokens(x: View, route: Routing) -> _Tokens:
    return _Tokens(x, route.tokens, symbols.maximum(x.strides[0], 0) // CHUNK_BYTES)


class _FusedLayer(Layer):
    FIRST_HALF = "{}, gathering in its loader and activating{} in its epilogue"

    def __init__(
        self, problem: MoeProblem, up: RaggedProblem, kernel: ragged.TiledKernel, second: Runner[RaggedOperands]
    ) -> None:
        self._up, self._kernel, self._defines = up, kernel, activations.defines(problem.activation)
        self._fused = ragged.TiledRunner(up, kernel, **self._defines)
        super().__init__(problem, self._fused, second)
        self.name = f"fused {self.name}"

    def first_half(self, operands: MoeOperands, route: Routing, kept: View | None, stream: Queue) -> Factor:
        if kept and not (activations.is_gated(self.problem.activation) and Spec.of(kept).is_chunked(1)):
            unfused = Layer(self.problem, next(iter(ragged.HOPPER.runners(self._up))), self._second)
            return unfused.first_half(operands, route, kept, stream)
        problem, w_up = self.problem, operands.w_up.with_float32_scales(stream)
        x = rows.gather_scales(operands.x.with_float32_scales(stream), route, stream)
        product, weights = RaggedOperands(x, w_up, route.sizes, operands.bias_up), Scales.of(w_up.mT)
        if quantized := layer.quantized_hidden(problem):
            scaled = quantized.join(outputs.allocated(quantized, stream, purpose="scratch"))
            scaling = ragged.Scaling(Scales.of(x), weights), Matrix.of(scaled.scale)
            self._fused.launch(_tokens(x.data, route), product, scaled.data, stream, *scaling)
            return scaled.factor
        hidden = staging.padded(stream, (problem.pairs, problem.width), problem.dtype)
        if kept:
            kernel = self._kernel._replace(arguments=_KEEPING_ARGUMENTS)
            keeping = ragged.TiledRunner(self._up, kernel, **self._defines, keeps="1")
            keeping.launch(_tokens(x.data, route), product, hidden, stream, Matrix.of(kept), weights)
        else:
            self._fused.launch(_tokens(x.data, route), product, hidden, stream, weights)
        return Factor(hidden)


def _fusions(problem: MoeProblem, up: RaggedProblem) -> list[tuple[RaggedProblem, ragged.TiledKernel]]:
    """The kernel, if any, that gathers and activates this first product, with the problem as it sees it."""
    if not _can_gather(problem) or conversions.converted(up).rhs.data.dtype is not up.rhs.data.dtype:
        return []
    if problem.x.data.dtype in hopper.WIDE_TYPES:
        return [(up, _fused_kernel(ragged.candidates(up)[0]))]
    return [(up._replace(out_type=problem.x.data.dtype), _FUSED_BLOCKS)] if _can_quantize(problem, up) else []


def _runners(problem: MoeProblem) -> Iterator[Layer]:
    (up, down), products = layer.products(problem), ragged.HOPPER.runners
    for fusion in _fusions(problem, up):
        yield from (_FusedLayer(problem, *fusion, second) for second in itertools.islice(products(down), 2))
    yield from (Layer(problem, next(iter(products(up))), second) for second in itertools.islice(products(down), 2))


# The backward pass may have a product that only the portable ragged dot serves.
HOPPER = MoeImplementation(
    "hopper", _runners, _refusal, _default_variants, backward=functools.partial(gradients.compute, "fused")
)
