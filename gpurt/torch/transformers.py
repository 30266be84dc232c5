"""The experts and the attention of transformers' models."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpurt.torch import calls
from gpurt.torch.attending import attention
from gpurt.torch.experts import moe
from gpurt.torch.ragged import ragged_dot

_NAME = "gpurt"
_GATED = {"SiLU": "swiglu", "SiLUActivation": "swiglu", "GELUTanh": "geglu", "NewGELUActivation": "geglu"}
_PLAIN = {"ReLU": "relu", "GELUTanh": "gelu", "NewGELUActivation": "gelu"}
_GPT_OSS = {"alpha": 1.702, "limit": 7}

# Models hand attention every keyword that they were given. These have no bearing on its result.
_PASSING_THROUGH = frozenset(
    """
    position_ids position_embeddings cache_position past_key_values use_cache return_dict output_hidden_states
    output_router_logits num_items_in_batch labels shift_labels logits_to_keep token_type_ids mm_token_type_ids
    encoder_hidden_states encoder_attention_mask interpolate_pos_encoding rope_deltas layer_idx seq_idx
    max_length_q max_length_k max_seqlen deterministic
    """.split()  # noqa: SIM905
)


def register_transformers() -> None:
    """Make ``experts_implementation="gpurt"`` and ``attn_implementation="gpurt"`` work, in transformers 5."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    from transformers.integrations.moe import ExpertsInterface
    from transformers.masking_utils import sdpa_mask

    ExpertsInterface.register(_NAME, _experts)
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, sdpa_mask)  # without one, padding would be ignored
    if not hasattr(PreTrainedModel.get_correct_attn_implementation, "knows_gpurt"):
        PreTrainedModel.get_correct_attn_implementation = _refusing(PreTrainedModel.get_correct_attn_implementation)


def _refusing(choose: Callable[..., str]) -> Callable[..., str]:
    """A model with attention of its own would accept our name, and then misread our mask."""

    @functools.wraps(choose)
    def choose_or_refuse(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        if chosen == _NAME and not model._can_set_attn_implementation():
            raise NotImplementedError(
                f'{type(model).__name__} has its own attention, so attn_implementation cannot be "{_NAME}"'
            )
        return chosen

    choose_or_refuse.knows_gpurt = True  # type: ignore[attr-defined]
    return choose_or_refuse


def _experts(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    names = "gate_up_proj" if self.has_gate else "up_proj", "down_proj"
    w_up, w_down = (getattr(self, name) if self.is_transposed else getattr(self, name).mT for name in names)
    bias_up, bias_down = (getattr(self, f"{name}_bias") if self.has_bias else None for name in names)
    if activation := _fused_activation(self):
        routing = top_k_index, top_k_weights
        out = moe(hidden_states, w_up, w_down, *routing, activation=activation, bias_up=bias_up, bias_down=bias_down)
        return out.to(hidden_states.dtype)

    # The module's own activation, between two ragged dots. Skipped ids sort last, and their rows are zero.
    experts, choices = w_up.shape[0], top_k_index.shape[1]
    ids, pairs = top_k_index.flatten().where(top_k_index.flatten() >= 0, experts).clamp(max=experts).sort()
    sizes = ids.new_zeros(experts + 1).index_add(0, ids, torch.ones_like(ids))[:-1]
    inputs = ragged_dot(hidden_states[pairs // choices], w_up, sizes, bias=bias_up)
    results = ragged_dot((self._apply_gate if self.has_gate else self.act_fn)(inputs), w_down, sizes, bias=bias_down)
    weighted = results[pairs.argsort()].unflatten(0, top_k_index.shape) * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)


def _fused_activation(module: Any) -> str | None:
    """The name of the module's activation, if it is one that ``moe`` has."""
    function = type(getattr(module, "act_fn", None)).__name__
    if not module.has_gate:
        return _PLAIN.get(function)
    gate = getattr(module._apply_gate, "__qualname__", None)
    if gate == "GptOssExperts._apply_gate" and all(getattr(module, name) == value for name, value in _GPT_OSS.items()):
        return "gpt_oss"
    return _GATED.get(function) if gate == "_default_apply_gate" else None


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    _refuse(others, has_mask=attention_mask is not None)
    causal: bool | str = False
    window = None
    if attention_mask is None:  # a mask holds both. One query is the last, and more start an empty cache
        if getattr(module, "is_causal", True) if is_causal is None else is_causal:
            causal = "bottom_right" if query.shape[2] == 1 else True
        if sliding_window is not None and sliding_window < key.shape[2]:
            window = sliding_window - 1, sliding_window - 1
    mask = _mask(attention_mask, position_bias, key.shape[2])
    options: dict[str, Any] = {"causal": causal, "scale": scaling, "mask": mask, "window": window, "dropout": dropout}
    out, stats = attention(query, key, value, **options, return_stats=True)
    if s_aux is not None:  # a sink is one more key, whose value is zero
        out = out * torch.sigmoid(stats - s_aux[:, None]).to(out.dtype)[..., None]
    return out.transpose(1, 2).contiguous(), None


def _refuse(options: dict[str, Any], has_mask: bool) -> None:
    for name, value in options.items():
        if value is None or value is False or name in _PASSING_THROUGH:
            continue
        if name in ("cu_seq_lens_q", "cu_seq_lens_k") and (has_mask or len(value) <= 2):
            continue  # packed sequences are kept apart by the mask
        raise NotImplementedError(f'attn_implementation="{_NAME}" does not implement {name}; use "eager"')


def _mask(mask: Tensor | None, bias: Tensor | None, keys: int) -> Tensor | None:
    if mask is not None:
        mask = mask[..., :keys]
        if mask.is_floating_point():  # a row that is hidden by a huge finite number would get a wrong gradient
            mask = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
    if bias is None:
        return mask
    if torch.is_grad_enabled():
        calls.refuse_gradient(bias, "attention: position_bias")
    return bias if mask is None else bias + mask if mask.is_floating_point() else bias.where(mask, -torch.inf)
