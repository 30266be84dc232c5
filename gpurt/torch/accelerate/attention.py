"""The attention layers of diffusers' transformers. Whatever their processor, it ends in one function of PyTorch's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from gpurt.torch import calls
from gpurt.torch.accelerate import availability, layer_tuning, memo
from gpurt.torch.accelerate.overriding import override
from gpurt.torch.accelerate.regions import Forward, Mode, Region
from gpurt.torch.ops.attention import attention

FEWEST_TOKENS = 1024  # With fewer, the time that the host takes to watch a layer's calls could exceed the gain.
HEAD_SIZES = (64, 128, 256)


def is_layer(stock: Any) -> bool:
    return hasattr(stock, "set_processor") and _is_from_diffusers(stock)


def is_transformer(stock: Any) -> bool:
    """Whether it is such a model or a part of one. An autoencoder's attention has heads that are too large."""
    is_named = any("Transformer" in each.__name__ for each in stock.__mro__)
    return (is_named and _is_from_diffusers(stock)) or stock.__module__.startswith("diffusers.models.transformers.")


def _is_from_diffusers(stock: Any) -> bool:
    return any(each.__module__.startswith("diffusers.") for each in stock.__mro__)


def refusal(layer: nn.Module) -> str | None:
    width, heads = getattr(layer, "inner_dim", None), getattr(layer, "heads", None)
    if isinstance(width, int) and isinstance(heads, int) and heads and width // heads not in HEAD_SIZES:
        return f"has heads of {width // heads} features, and gpurt's Hopper kernel takes 64, 128 and 256"
    return None


def methods(stock: Any) -> dict[str, Forward]:
    original = stock.forward  # diffusers allows some classes in graphs, and dynamo cannot look up their methods.

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = original if torch.compiler.is_compiling() else stock.forward
        x = args[0] if args else kwargs.get("hidden_states")
        if isinstance(x, Tensor) and x.ndim == 3 and x.shape[1] >= FEWEST_TOKENS and _may_run(x.device):
            with _Redirection():
                return own(self, *args, **kwargs)
        return own(self, *args, **kwargs)

    for function in (_may_run, _is_unrestricted):
        torch.compiler.assume_constant_result(function)
    return override(stock, "forward", forward, forward, may_idle=False)


def _may_run(device: torch.device) -> bool:
    """An export must run without gpurt. Dynamo calls this, because in some versions it traces is_exporting as true."""
    return not torch.compiler.is_exporting() and is_hopper(device)


def is_hopper(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    return torch.cuda.get_device_properties(device).major == 9 and availability.has_kernels(device)


def _is_unrestricted() -> bool:
    """Whether the caller has left the choice of kernel open. ``sdpa_kernel`` and diffusers' backends narrow it."""
    cuda: Any = torch.backends.cuda
    return bool(cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and cuda.math_sdp_enabled())


class _Redirection(TorchFunctionMode):
    """It lasts for one layer's call, on one thread, so no other model sees it."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            func = _attend
        elif func is Tensor.unflatten and not kwargs and isinstance(args[1], int):
            func = torch.unflatten  # Under a mode, dynamo steps into the method and cannot trace it.
        return func(*args, **kwargs or {})


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    def theirs(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, **options)

    operands = query, key, value
    if dropout_p or is_causal or not _serves(operands, attn_mask, **options) or not _is_unrestricted():
        return theirs(*operands)
    ours = functools.partial(attention, mask=attn_mask, scale=options.get("scale"))
    is_long = key.shape[2] >= FEWEST_TOKENS
    if torch.compiler.is_compiling():
        return ours(*operands) if is_long else theirs(*operands)
    kind = "attention", query.shape[3], memo.kind(key), attn_mask is None
    result: Tensor = Region(Mode.FAST).call(layer_tuning.run, (ours, theirs, operands, kind, lambda: is_long), {})
    return result


def _serves(
    operands: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    scale: float | None = None,
    enable_gqa: bool = False,
    **unknown: Any,
) -> bool:
    """Whether the Hopper kernel would run. Training stays with PyTorch, since gpurt's backward pass is cuDNN's too."""
    q, k, v = operands
    for each in operands:
        if type(each) is not Tensor or each.is_nested or each.ndim != 4 or each.stride(3) != 1:
            return False
        if calls.autocast_type(each) not in (torch.bfloat16, torch.float16):
            return False
        if each.requires_grad and torch.is_grad_enabled():
            return False
    if unknown or (scale is not None and scale <= 0) or q.shape[3] not in HEAD_SIZES:
        return False
    if k.shape != v.shape or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        return False
    if q.shape[1] != k.shape[1] and not enable_gqa:
        return False
    return mask is None or (type(mask) is Tensor and mask.dtype is torch.bool and mask.shape[1:] == (1, 1, k.shape[2]))
