"""The mixture-of-experts layers of vLLM 0.20, on gpurt's operands, each captured in a CUDA graph.

Preparing the weights is free, and the ids and router weights come in the types that each peer reads. Sorting them is
timed. vLLM brings its own copy of triton_kernels, and prefers a standalone one where that is installed.
"""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from method import torch

import gpurt as rt

Run = Callable[[], Any]

_MARLIN_HIDDEN, _MARLIN_WIDTH = 256, 128  # vLLM pads these sizes to such multiples


def installed(dtype: str) -> dict[str, Callable[..., Run]]:
    """The peers for weights of this type. Each takes the operands of ``rt.moe`` and the name of its activation."""
    if not (torch and importlib.util.find_spec("vllm")):
        return {}
    from vllm.utils.import_utils import has_triton_kernels

    peers = {"bfloat16": {"vLLM": _fused_experts}, "mxfp4": {"Marlin": _marlin}}.get(dtype, {})
    return peers | {"triton_kernels": _triton_kernels} if peers and has_triton_kernels() else peers


def _in_a_graph(call: Run) -> Run:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):  # gpurt may free memory meanwhile.
        result = call()
    return lambda keep=call: graph.replay() or result


def _stored(*weights: rt.Array) -> list[Any]:
    """The tensors [experts, n, k], as checkpoints store them."""
    return [torch.from_dlpack(each.mT).contiguous() for each in weights]


def _fused_experts(
    x: rt.Array, w_up: rt.Array, w_down: rt.Array, ids: rt.Array, weights: rt.Array, activation: str
) -> Run:
    """The Triton layer. It takes a tuned configuration if vLLM has one for this device and shape."""
    from vllm.model_executor.layers.fused_moe import MoEActivation, fused_experts

    gate = MoEActivation.SWIGLUOAI if activation == "gpt_oss" else MoEActivation.SILU
    routing = torch.from_dlpack(weights).float(), torch.from_dlpack(ids).int()
    operands = torch.from_dlpack(x), *_stored(w_up, w_down), *routing
    return _in_a_graph(functools.partial(fused_experts, *operands, activation=gate))


def _triton_kernels(x: rt.Array, w_up: Any, w_down: Any, ids: rt.Array, weights: rt.Array, activation: str) -> Run:
    """Two calls of matmul_ogs, the first with a fused gate, on weights in bfloat16 or MXFP4."""
    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig
    from triton_kernels.matmul_ogs_details.opt_flags import reset_opt_flags_constraints
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as library
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

    def swizzle(matrices: rt.Scaled) -> tuple[Any, Any]:
        codes, flex, scales = _swizzle_mxfp4(*_stored(matrices.data, matrices.scale))
        return codes, PrecisionConfig(weight_scale=scales, flex_ctx=FlexCtx(rhs_data=flex))

    reset_opt_flags_constraints()  # Swizzling an earlier workload's weights has turned split-K off.
    options: dict[str, Any] = {"quant_config": config.FUSED_MOE_UNQUANTIZED_CONFIG}
    if isinstance(w_up, rt.Scaled):
        (up, down), precisions = zip(swizzle(w_up), swizzle(w_down), strict=True)
        options["quant_config"] = config.mxfp4_w4a16_moe_quant_config(*precisions)
    else:
        up, down = (each.mT for each in _stored(w_up, w_down))
    if activation == "swiglu":
        # Its only gate is gpt-oss's, which reads alternate columns and adds 1 to the odd ones. A bias takes that away.
        up = torch.stack(up.mT.chunk(2, dim=1), dim=2).flatten(1, 2).mT
        bias = torch.tensor([0.0, -1.0], device=up.device).repeat(len(up), up.shape[2] // 2)
        options = {"quant_config": config.biased_moe_quant_config(bias, None)}
        options |= {"swiglu_alpha": 1.0, "swiglu_limit": math.inf}
    tokens, chosen, shares = torch.from_dlpack(x), torch.from_dlpack(ids).short(), torch.from_dlpack(weights)

    def call() -> Any:
        out, routing = torch.empty_like(tokens), library.make_routing_data(chosen, shares, up.shape[0])
        return library.triton_kernel_fused_experts(out, tokens, up, down, *routing, topk=chosen.shape[1], **options)

    return _in_a_graph(call)


def _marlin(x: rt.Array, w_up: rt.Scaled, w_down: rt.Scaled, ids: rt.Array, weights: rt.Array, activation: str) -> Run:
    """Marlin on MXFP4 weights with gpt-oss's gate. Padding the tokens is free, like padding the weights."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe import MoEActivation
    from vllm.model_executor.layers.fused_moe.fused_marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new
    from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import prepare_moe_mxfp4_layer_for_marlin
    from vllm.scalar_type import scalar_types

    assert activation == "gpt_oss", "only alternating gate columns can be padded at the end"
    pad, (_, width, hidden) = torch.nn.functional.pad, w_down.shape
    more_hidden, more_width = -hidden % _MARLIN_HIDDEN, -width % _MARLIN_WIDTH

    def padded(up: rt.Array, down: rt.Array, values_per_byte: int) -> tuple[Any, Any]:
        first, second = _stored(up, down)
        return (
            pad(first, (0, more_hidden // values_per_byte, 0, 2 * more_width)),
            pad(second, (0, more_width // values_per_byte, 0, more_hidden)),
        )

    tokens = pad(torch.from_dlpack(x), (0, more_hidden))
    stored = *padded(w_up.data, w_down.data, 2), *padded(w_up.scale, w_down.scale, 32)
    layer = SimpleNamespace(params_dtype=tokens.dtype)
    up, down, *scales, _, _ = prepare_moe_mxfp4_layer_for_marlin(layer, *stored, None, None)
    routing, out = (torch.from_dlpack(weights).float(), torch.from_dlpack(ids).int()), torch.empty_like(tokens)
    operands = tokens, up, down, None, None, *scales, *routing, scalar_types.float4_e2m1f.id
    options = {"activation": MoEActivation.SWIGLUOAI, "workspace": marlin_make_workspace_new(tokens.device, 4)}

    def call() -> Any:
        fused_marlin_moe(*operands, moe_sum=_custom_ops.moe_sum, output=out, **options)
        return out[:, :hidden]

    return _in_a_graph(call)
