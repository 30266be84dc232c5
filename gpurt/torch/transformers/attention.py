"""The attention of transformers' models, and its masks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpurt import private
from gpurt.torch import calls
from gpurt.torch.ops.attention import attention

# Models hand attention every keyword that they were given. These have no bearing on its result, or are in the mask.
_PASSING_THROUGH = frozenset(
    """
    position_ids position_embeddings cache_position past_key_values use_cache return_dict output_hidden_states
    output_router_logits num_items_in_batch labels shift_labels logits_to_keep token_type_ids mm_token_type_ids
    encoder_hidden_states encoder_attention_mask interpolate_pos_encoding rope_deltas layer_idx seq_idx
    max_length_q max_length_k max_seqlen deterministic sliding_window
    """.split()  # noqa: SIM905
)

# For each class of configuration, whether all of its models can take a mask that is boolean or left out.
_takes_sdpa_masks: dict[type, bool] = {}
# gpt-oss lacks sdpa only because of its sinks. Doge and UMT5 claim sdpa, but may not be causal without a mask.
_SDPA_EXCEPTIONS = {"gpt_oss": True, "doge": False, "umt5": False}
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
        _takes_sdpa_masks[kind] = takes and _takes_sdpa_masks.get(kind, True)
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


def make_mask(*args: Any, config: Any = None, **options: Any) -> Tensor | None:
    """Make sdpa's mask, which is faster, if the model is known to take it. Other models may extend or add to theirs."""
    from transformers.masking_utils import eager_mask, sdpa_mask

    # These need their causal mask. Gemma 4 drops queries before its shared layers, and PaliGemma sets is_causal=False.
    if getattr(config, "num_kv_shared_layers", 0) or getattr(config, "use_bidirectional_attention", None) is True:
        options["allow_is_causal_skip"] = False
    make = sdpa_mask if _takes_sdpa_masks.get(type(config)) else eager_mask
    return make(*args, config=config, **options)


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
    **others: Any,
) -> tuple[Tensor, None]:
    _refuse(others, has_mask=attention_mask is not None)
    causal: bool | str = False
    if attention_mask is None and (_is_causal(module) if is_causal is None else is_causal):
        causal = "bottom_right" if query.shape[2] == 1 else True  # one query is the last, and more start an empty cache
    mask = _mask(attention_mask, position_bias, key.shape[2])
    options: dict[str, Any] = {"causal": causal, "scale": scaling, "mask": mask, "dropout": dropout}
    if s_aux is None:
        out = attention(query, key, value, return_stats=False, **options)
    else:  # A sink is one more key, whose value is zero.
        out, stats = attention(query, key, value, return_stats=True, **options)
        out = out * torch.sigmoid(stats - s_aux[:, None]).to(out.dtype)[..., None]
    return out.transpose(1, 2).contiguous(), None


def _is_causal(module: Any) -> bool:
    """Whether no mask stands for a causal one. If the module does not say, sdpa takes it so and eager does not."""
    if type(module).__name__ in _NEVER_CAUSAL:
        return False
    return getattr(module, "is_causal", _takes_sdpa_masks.get(type(getattr(module, "config", None)), True))


def _refuse(options: dict[str, Any], has_mask: bool) -> None:
    for name, value in options.items():
        if value is None or value is False or name in _PASSING_THROUGH:
            continue
        if name in ("cu_seq_lens_q", "cu_seq_lens_k") and (has_mask or len(value) <= 2):
            continue  # The mask keeps packed sequences apart.
        raise NotImplementedError(f'attn_implementation="gpurt" does not implement {name}; use "eager"')


def _mask(mask: Tensor | None, bias: Tensor | None, keys: int) -> Tensor | None:
    if mask is not None:
        mask = mask[..., :keys]
    if bias is None:
        return mask
    if torch.is_grad_enabled():
        calls.refuse_gradient(bias, "attention: position_bias")
    return bias if mask is None else bias + mask if mask.is_floating_point() else bias.where(mask, -torch.inf)
