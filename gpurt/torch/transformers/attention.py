"""The attention of transformers' models."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpurt import private
from gpurt.torch import calls
from gpurt.torch.ops.attention import attention
from gpurt.torch.transformers.patterns import LazyMask, materialized

# Models hand attention every keyword that they were given. These have no bearing on its result, or are in the mask.
_PASSING_THROUGH = frozenset(
    """
    position_ids position_embeddings cache_position past_key_values use_cache return_dict output_hidden_states
    output_router_logits num_items_in_batch labels shift_labels logits_to_keep token_type_ids mm_token_type_ids
    encoder_hidden_states encoder_attention_mask interpolate_pos_encoding rope_deltas layer_idx seq_idx
    cu_seq_lens_k max_length_q max_length_k max_seqlen deterministic sliding_window
    """.split()  # noqa: SIM905
)

# For each class of configuration, whether all of its models can take a mask that is boolean or left out.
TAKES_SDPA_MASKS: dict[type, bool] = {}
# These lack sdpa only because of their sinks or their softcap.
_SDPA_EXCEPTIONS = dict.fromkeys(["gpt_oss", "gemma2", "vaultgemma"], True)
_SDPA_EXCEPTIONS |= {"doge": False, "umt5": False}  # They claim sdpa, but may not be causal without a mask.
# These layers see every key under eager, although sdpa's rule would make them causal.
_NEVER_CAUSAL = frozenset(
    """
    LayoutLMSelfAttention LightGlueAttention MllamaTextCrossAttention MllamaVisionAttention
    Phi4MultimodalAudioAttention Phi4MultimodalVisionAttention
    """.split()  # noqa: SIM905
)


def checking(choose: Callable[..., str]) -> Callable[..., str]:
    """Note which masks a model can take, and refuse a model that would accept our name but never call us."""

    @functools.wraps(choose)
    def choose_or_refuse(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        kind = type(model.config)
        takes = _SDPA_EXCEPTIONS.get(kind.model_type, private.supports_sdpa(model))
        TAKES_SDPA_MASKS[kind] = takes and TAKES_SDPA_MASKS.get(kind, True)
        if chosen == "gpurt":
            refuse = functools.partial(_refuse_model, type(model).__name__)
            if not private.uses_attention_interface(model):
                refuse()
            # Some layers of GIT and SAM look their class up by our name, which would be a bare KeyError.
            for name, table in vars(inspect.getmodule(type(model))).items():
                if name.endswith("_ATTENTION_CLASSES"):
                    table["gpurt"] = refuse
        return chosen

    choose_or_refuse.knows_gpurt = True  # type: ignore[attr-defined]
    return choose_or_refuse


def _refuse_model(name: str, /, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(f'{name} has its own attention, so attn_implementation cannot be "gpurt"')


def forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    cu_seq_lens_q: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not _PASSING_THROUGH.issuperset(others):
        _refuse(others)
    sizes = query.shape[0], query.shape[2], key.shape[2]
    is_causal = _is_causal(module) if is_causal is None else is_causal
    # A reentrant checkpoint's first pass has no gradients. Its second may get the dense mask, and must drop alike.
    needs_dense = position_bias is not None or (dropout and not torch.is_grad_enabled())
    mask = attention_mask
    if isinstance(mask, LazyMask) and mask.made is None and mask.pattern.sizes == sizes and not needs_dense:
        _, causal, window, mask, kv_lengths, totals = mask.pattern
    else:
        causal, window, kv_lengths, totals = False, None, None, None
        if mask is None and is_causal:
            causal = "bottom_right" if sizes[1] == 1 else True  # One query is the last, and more start an empty cache.
        mask = _mask(materialized(mask), position_bias, sizes[2])
    if totals is None and cu_seq_lens_q is not None and len(cu_seq_lens_q) > 2:
        # Outside causal self-attention, they may count other tokens than this layer's, as in a vision tower.
        applies = sizes[1] == sizes[2] and (causal is True or is_causal)
        if applies and mask is None and kv_lengths is None:
            totals = cu_seq_lens_q
        elif applies and (mask is None or mask.dtype is torch.bool):
            mask = _kept_apart(materialized(attention_mask)[..., : sizes[2]], cu_seq_lens_q, sizes)
            causal, window, kv_lengths, totals = False, None, None, None
        elif attention_mask is None:
            _refuse({"cu_seq_lens_q outside causal self-attention": True})
    if is_joined := totals is not None and sizes[0] > 1:
        query, key, value = (each.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for each in (query, key, value))
    out = attention(
        query,
        key,
        value,
        causal=causal,
        scale=scaling,
        mask=mask,
        window=window,
        lengths=None if kv_lengths is None else (None, kv_lengths),
        dropout=dropout,
        softcap=softcap,
        sinks=s_aux,
        cu_seqlens=None if totals is None else (totals, totals),
    )
    out = out.transpose(1, 2).contiguous()
    return out[0].unflatten(0, sizes[:2]) if is_joined else out, None


def _kept_apart(mask: Tensor, totals: Tensor, sizes: tuple[int, int, int]) -> Tensor:
    """Also hide the other sequences. The last total shows whether the totals count padding or leave it out."""
    batch, _, keys = sizes
    is_real = mask.any(2).any(1).expand(batch, keys).flatten()
    skips_padding = totals[-1] == is_real.sum()
    tokens = (is_real | ~skips_padding).cumsum(0) - 1
    sequences = torch.searchsorted(totals, tokens, right=True).view(batch, 1, 1, keys)
    is_together = sequences == sequences.mT
    if batch > 1:  # Any other totals say nothing of where the rows lie.
        is_together |= ~skips_padding & (totals[-1] != batch * keys)
    return mask & is_together


def _is_causal(module: Any) -> bool:
    """Whether no mask stands for a causal one. If the module does not say, sdpa takes it so and eager does not."""
    if type(module).__name__ in _NEVER_CAUSAL:
        return False
    return getattr(module, "is_causal", TAKES_SDPA_MASKS.get(type(getattr(module, "config", None)), True))


def _refuse(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None and value is not False and name not in _PASSING_THROUGH:
            raise NotImplementedError(f'attn_implementation="gpurt" does not implement {name}; use "eager"')


def _mask(mask: Tensor | None, bias: Tensor | None, keys: int) -> Tensor | None:
    if mask is not None and mask.shape[-1] > keys:
        mask = mask[..., :keys]
    if bias is None:
        return mask
    if torch.is_grad_enabled():
        calls.refuse_gradient(bias, "attention: position_bias")
    return bias if mask is None else bias + mask if mask.is_floating_point() else bias.where(mask, -torch.inf)
