"""A layer on Hopper. Where it can, one kernel gathers, multiplies, activates and, for fp8, quantizes."""

import itertools
from collections.abc import Iterator

from gpurt import dtypes
from gpurt.backends.protocol import Target
from gpurt.dispatch import Runner
from gpurt.families import hopper
from gpurt.families.structs import Matrix, Scales
from gpurt.jit.build import Variant
from gpurt.operands import BLOCK, Factor, Spec, outputs, staging
from gpurt.ops.moe import activations, decoding, gathering, hopper_backward, layer
from gpurt.ops.moe.gathering import Tokens
from gpurt.ops.moe.layer import Layer, MoeImplementation
from gpurt.ops.moe.problem import MoeOperands, MoeProblem
from gpurt.ops.moe.routing import Routing
from gpurt.ops.ragged_dot import conversions, hopper as ragged
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.runtime import Queue, View

_KEEPING_ARGUMENTS = ragged.kernel_arguments(Tokens, kept=Matrix, scales=Scales)
_FUSED_BLOCKS = ragged.TiledKernel(
    "moe/hopper_blocks.cu",
    ragged.kernel_arguments(Tokens, scaling=ragged.Scaling, out_scales=Matrix),
    ragged.WARP_SUBTILES(rows=128, columns=256, stages=4, cluster=1),
)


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
    bf16, fp8, kernels = dtypes.BFLOAT16, dtypes.E4M3FN, map(gathering.kernel, ragged.WIDE_KERNELS)
    variants = [each.variant(bf16, bf16, bf16, None, major, False) for each in kernels for major in ("k", "mn")]
    variants.append(_FUSED_BLOCKS.variant(fp8, fp8, fp8, None, "k", True))
    forward = [each.also(activation="swiglu") for each in variants]
    return [*forward, *decoding.default_variants(), *hopper_backward.default_variants()]


def _can_quantize(problem: MoeProblem, up: RaggedProblem) -> bool:
    """A tile must hold the gates and the ups of one block of activations."""
    is_in_halves = activations.name(problem.activation) in ("swiglu", "geglu") and problem.width % BLOCK == 0
    is_native = problem.w_up.data.dtype in dtypes.FP8 and not ragged.differs_by_column(up)
    return is_in_halves and is_native and layer.quantized_hidden(problem) is not None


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
        x = operands.x.with_float32_scales(stream)
        product, weights = RaggedOperands(x, w_up, route.sizes, operands.bias_up), Scales.of(w_up.mT)
        if quantized := layer.quantized_hidden(problem):
            scaled = quantized.join(outputs.allocated(quantized, stream, purpose="scratch"))
            scaling = ragged.Scaling(Scales.of(x), weights), Matrix.of(scaled.scale)
            self._fused.launch(Tokens.of(x.data, route), product, scaled.data, stream, *scaling)
            return scaled.factor
        hidden = staging.padded(stream, (problem.pairs, problem.width), problem.dtype)
        if kept:
            kernel = self._kernel._replace(arguments=_KEEPING_ARGUMENTS)
            keeping = ragged.TiledRunner(self._up, kernel, **self._defines, keeps="1")
            keeping.launch(Tokens.of(x.data, route), product, hidden, stream, Matrix.of(kept), weights)
        else:
            self._fused.launch(Tokens.of(x.data, route), product, hidden, stream, weights)
        return Factor(hidden)


def _fusions(problem: MoeProblem, up: RaggedProblem) -> list[tuple[RaggedProblem, ragged.TiledKernel]]:
    """The kernel, if any, that gathers and activates this first product, with the problem as it sees it."""
    reads_weights = conversions.converted(up).rhs.data.dtype is up.rhs.data.dtype
    if problem.width % 8 or not gathering.can_gather(problem.x.data) or not reads_weights:
        return []
    if problem.x.data.dtype in hopper.WIDE_TYPES:
        return [(up, gathering.kernel(ragged.candidates(up)[0]))]
    return [(up._replace(out_type=problem.x.data.dtype), _FUSED_BLOCKS)] if _can_quantize(problem, up) else []


def _tiled_layers(problem: MoeProblem) -> Iterator[Layer]:
    (up, down), products = layer.products(problem), ragged.HOPPER.runners
    for fusion in _fusions(problem, up):
        yield from (_FusedLayer(problem, *fusion, second) for second in itertools.islice(products(down), 2))
    yield from (Layer(problem, next(iter(products(up))), second) for second in itertools.islice(products(down), 2))


def _runners(problem: MoeProblem) -> Iterator[Runner[MoeOperands]]:
    tiled = _tiled_layers(problem)
    if decoding.serves(problem):
        best_tiled = next(tiled)
        few = decoding.DecodingLayer(problem, best_tiled)
        yield from (few, best_tiled) if decoding.is_faster(problem) else (best_tiled, few)
    yield from tiled


HOPPER = MoeImplementation(
    "hopper", _runners, _refusal, _default_variants, backward=hopper_backward.HopperBackward.compute
)
