"""The experts and the attention of transformers' models."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpurt.torch import calls
from gpurt.torch.attending import attention
from gpurt.torch.experts import moe
from gpurt.torch.ragged import ragged_dot

_NAME = "gpurt"

# These are full names, because a model may give its own class or function the same short name.
_SILU = "torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation"
_GELU = "transformers.activations.GELUTanh", "transformers.activations.NewGELUActivation"
_GATED = dict.fromkeys(_SILU, "swiglu") | dict.fromkeys(_GELU, "geglu")
_PLAIN = dict.fromkeys(_GELU, "gelu") | {"torch.nn.modules.activation.ReLU": "relu"}
_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"
_GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate"
_GPT_OSS = {"alpha": 1.702, "limit": 7}

# The attributes of an experts module that we honour, or that have no bearing on its result.
_EXPERTS_ATTRIBUTES = frozenset(
    """
    has_gate has_bias is_transposed is_concatenated gate_up_proj up_proj down_proj gate_up_proj_bias up_proj_bias
    down_proj_bias act_fn _apply_gate num_experts hidden_size hidden_dim intermediate_size intermediate_dim training
    _is_expert_parallel
    """.split()  # noqa: SIM905
)
_FLAG_PREFIXES = "has_", "is_", "use_"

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


def register_transformers() -> None:
    """Make ``experts_implementation="gpurt"`` and ``attn_implementation="gpurt"`` work, in transformers 5."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(_NAME, _experts)
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _make_mask)  # without one, padding would be ignored
    if not hasattr(PreTrainedModel.get_correct_attn_implementation, "knows_gpurt"):
        PreTrainedModel.get_correct_attn_implementation = _checking(PreTrainedModel.get_correct_attn_implementation)


def _checking(choose: Callable[..., str]) -> Callable[..., str]:
    """Note which masks a model can take, and refuse a model that would accept our name but never call us."""

    @functools.wraps(choose)
    def choose_or_refuse(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        kind = type(model.config)
        takes = _SDPA_EXCEPTIONS.get(kind.model_type, model._supports_sdpa)
        _takes_sdpa_masks[kind] = takes and _takes_sdpa_masks.get(kind, True)
        if chosen == _NAME:
            refuse = functools.partial(_refuse_model, type(model).__name__)
            if not model._can_set_attn_implementation():
                refuse()
            # Some layers of GIT and SAM look their class up by our name, which would be a bare KeyError.
            for name, table in vars(inspect.getmodule(type(model))).items():
                if name.endswith("_ATTENTION_CLASSES"):
                    table[_NAME] = refuse
        return chosen

    choose_or_refuse.knows_gpurt = True  # type: ignore[attr-defined]
    return choose_or_refuse


def _refuse_model(name: str, /, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(f'{name} has its own attention, so attn_implementation cannot be "{_NAME}"')


def _experts(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if unknown := _unknown_attributes(self):
        raise NotImplementedError(
            f'experts_implementation="{_NAME}" does not implement {unknown} of {type(self).__name__}; use "eager"'
        )
    has_norm = getattr(self, "has_post_expert_norm", False)
    names = "gate_up_proj" if self.has_gate else "up_proj", "down_proj"
    w_up, w_down = (getattr(self, name) if self.is_transposed else getattr(self, name).mT for name in names)
    bias_up, bias_down = (getattr(self, f"{name}_bias") if self.has_bias else None for name in names)
    if not has_norm and (activation := _fused_activation(self)):
        routing = top_k_index, top_k_weights
        out = moe(hidden_states, w_up, w_down, *routing, activation=activation, bias_up=bias_up, bias_down=bias_down)
        return out.to(hidden_states.dtype)

    # The module's own activation, between two ragged dots. Skipped ids sort last, and their rows are zero.
    experts, choices = w_up.shape[0], top_k_index.shape[1]
    ids, pairs = top_k_index.flatten().where(top_k_index.flatten() >= 0, experts).clamp(max=experts).sort()
    sizes = ids.new_zeros(experts + 1).index_add(0, ids, torch.ones_like(ids))[:-1]
    inputs = ragged_dot(hidden_states[pairs // choices], w_up, sizes, bias=bias_up)
    results = ragged_dot((self._apply_gate if self.has_gate else self.act_fn)(inputs), w_down, sizes, bias=bias_down)
    order = pairs.argsort()
    results, ids = results[order], ids[order]
    if has_norm:  # a norm with a bias would bring the skipped rows back
        results = self._apply_post_expert_norm(results, ids.clamp(max=experts - 1)).where(ids[:, None] < experts, 0)
    weighted = results.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _unknown_attributes(module: Any) -> str:
    """Name what we would ignore: the module's flags that are set, and whatever else its eager ``forward`` uses."""
    kind: type = type(module)
    names = _suspect_names(kind).union(name for name in vars(module) if name.startswith(_FLAG_PREFIXES))
    names -= _EXPERTS_ATTRIBUTES
    if hasattr(module, "_apply_post_expert_norm"):
        names -= {"has_post_expert_norm", "_apply_post_expert_norm"}
    values = {name: getattr(module, name, None) for name in names}
    unknown = [name for name, value in values.items() if value is not None and value is not False]
    if module.has_gate and not module.is_concatenated and _full_name(module._apply_gate) == _DEFAULT_GATE:
        unknown.append("is_concatenated=False")  # the default gate splits its input in halves
    return ", ".join(sorted(unknown))


@functools.cache
def _suspect_names(kind: type) -> frozenset[str]:
    """The flags of a class of experts, and the names in the ``forward`` that we replace but not in methods we call."""

    def names_in(function: Any) -> set[str]:
        code = getattr(inspect.unwrap(function), "__code__", None)
        return set(code.co_names if code else ())

    forwards = (vars(base).get("forward") for base in kind.__mro__)
    names = names_in(next((each for each in forwards if hasattr(each, "__wrapped__")), None))
    for method in ("_apply_gate", "_apply_post_expert_norm"):
        names -= names_in(getattr(kind, method, None))
    names.update(name for name in dir(kind) if name.startswith(_FLAG_PREFIXES))
    return frozenset(names.difference(dir(torch.nn.Module)))  # a call such as x.to() leaves its name in the code too


def _fused_activation(module: Any) -> str | None:
    """The name of the module's activation, if it is one that ``moe`` has."""
    function = _full_name(type(getattr(module, "act_fn", None)))
    if not module.has_gate:
        return _PLAIN.get(function)
    gate = _full_name(module._apply_gate)
    if gate == _GPT_OSS_GATE and all(getattr(module, name) == value for name, value in _GPT_OSS.items()):
        return "gpt_oss"
    return _GATED.get(function) if gate == _DEFAULT_GATE else None


def _full_name(thing: Any) -> str:
    return f"{getattr(thing, '__module__', '')}.{getattr(thing, '__qualname__', '')}"


def _make_mask(*args: Any, config: Any = None, **options: Any) -> Tensor | None:
    """Make sdpa's mask, which is faster, if the model is known to take it. Other models may extend or add to theirs."""
    from transformers.masking_utils import eager_mask, sdpa_mask

    # These need their causal mask. Gemma 4 drops queries before its shared layers, and PaliGemma sets is_causal=False.
    if getattr(config, "num_kv_shared_layers", 0) or getattr(config, "use_bidirectional_attention", None) is True:
        options["allow_is_causal_skip"] = False
    make = sdpa_mask if _takes_sdpa_masks.get(type(config)) else eager_mask
    return make(*args, config=config, **options)


def _attention(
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
    out, stats = attention(query, key, value, **options, return_stats=True)
    if s_aux is not None:  # a sink is one more key, whose value is zero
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
            continue  # packed sequences are kept apart by the mask
        raise NotImplementedError(f'attn_implementation="{_NAME}" does not implement {name}; use "eager"')


def _mask(mask: Tensor | None, bias: Tensor | None, keys: int) -> Tensor | None:
    if mask is not None:
        mask = mask[..., :keys]
    if bias is None:
        return mask
    if torch.is_grad_enabled():
        calls.refuse_gradient(bias, "attention: position_bias")
    return bias if mask is None else bias + mask if mask.is_floating_point() else bias.where(mask, -torch.inf)
