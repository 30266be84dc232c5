"""The experts of transformers' models."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from gpurt.torch.ops.moe import moe
from gpurt.torch.ops.ragged_dot import ragged_dot
from gpurt.torch.transformers import gates
from gpurt.torch.transformers.quantized import QuantizedExperts

_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"

# The attributes of an experts module that we honour, or that have no bearing on its result.
_EXPERTS_ATTRIBUTES = frozenset(
    """
    has_gate has_bias is_transposed is_concatenated gate_up_proj up_proj down_proj gate_up_proj_bias up_proj_bias
    down_proj_bias act_fn _apply_gate num_experts hidden_size hidden_dim intermediate_size intermediate_dim training
    _is_expert_parallel
    """.split()  # noqa: SIM905
)
_FLAG_PREFIXES = "has_", "is_", "use_"


def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if unknown := _unknown_attributes(self):
        raise NotImplementedError(
            f'experts_implementation="gpurt" does not implement {unknown} of {type(self).__name__}; use "eager"'
        )
    has_norm = getattr(self, "has_post_expert_norm", False)
    names = "gate_up_proj" if self.has_gate else "up_proj", "down_proj"
    w_up, w_down = (_weights(self, name) for name in names)
    bias_up, bias_down = (getattr(self, f"{name}_bias") if self.has_bias else None for name in names)
    if not has_norm and (activation := gates.fused_activation(self)):
        is_quantized = isinstance(self, QuantizedExperts)
        x = self.tokens(hidden_states, top_k_weights, bias_up, bias_down) if is_quantized else hidden_states
        routing = top_k_index, top_k_weights
        out = moe(
            x, w_up, w_down, *routing, activation=activation, bias_up=bias_up, bias_down=bias_down, recompute=False
        )
        return out.to(hidden_states.dtype)

    # The module's own activation, between two ragged dots. Skipped ids sort last, and their rows are zero.
    experts, choices = self.down_proj.shape[0], top_k_index.shape[1]
    ids, pairs = top_k_index.flatten().where(top_k_index.flatten() >= 0, experts).clamp(max=experts).sort()
    sizes = ids.new_zeros(experts + 1).index_add(0, ids, torch.ones_like(ids))[:-1]
    inputs = ragged_dot(hidden_states[pairs // choices], w_up, sizes, bias=bias_up)
    hidden = (self._apply_gate if self.has_gate else self.act_fn)(inputs)
    # Before its routing weight, a result may pass float16's range. A norm needs the type of its own parameters.
    wide = torch.float32 if inputs.dtype is torch.float16 and not has_norm else None
    results = ragged_dot(hidden, w_down, sizes, bias=bias_down, out_dtype=wide)
    order = pairs.argsort()
    results, ids = results[order], ids[order]
    if has_norm:  # A norm with a bias would bring the skipped rows back.
        results = self._apply_post_expert_norm(results, ids.clamp(max=experts - 1)).where(ids[:, None] < experts, 0)
    weighted = results.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)


def _weights(module: Any, name: str) -> Any:
    """One of the module's weights as [e, k, n]."""
    if isinstance(module, QuantizedExperts) and name in module.formats:
        return module.operand(name, module.is_transposed)
    return getattr(module, name) if module.is_transposed else getattr(module, name).mT


def _unknown_attributes(module: Any) -> str:
    """Name what we would ignore: the module's flags that are set, and whatever else its eager ``forward`` uses."""
    # Not every version of torch.compile can list a module's attributes. Those that its class sets are still checked.
    names = _names_to_check(type(module), () if torch.compiler.is_compiling() else tuple(vars(module)))
    values = {name: getattr(module, name, None) for name in names}
    unknown = [name for name, value in values.items() if value is not None and value is not False]
    if module.has_gate and not module.is_concatenated and gates.full_name(module._apply_gate) == _DEFAULT_GATE:
        unknown.append("is_concatenated=False")  # The default gate splits its input in halves.
    return ", ".join(sorted(unknown))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _names_to_check(kind: type, own: tuple[str, ...]) -> tuple[str, ...]:
    names = _suspect_names(kind).union(name for name in own if name.startswith(_FLAG_PREFIXES)) - _EXPERTS_ATTRIBUTES
    if hasattr(kind, "_apply_post_expert_norm") or "_apply_post_expert_norm" in own:
        names -= {"has_post_expert_norm", "_apply_post_expert_norm"}
    return tuple(names)


@functools.cache
def _suspect_names(kind: type) -> frozenset[str]:
    """The flags of a class of experts, and the names in the ``forward`` that we replace but not in methods we call."""

    def names_in(function: Any, unwraps: bool = True) -> set[str]:
        code = getattr(inspect.unwrap(function) if unwraps else function, "__code__", None)
        return set(code.co_names if code else ())

    forwards = (vars(base).get("forward") for base in kind.__mro__)
    names = names_in(next((each for each in forwards if hasattr(each, "__wrapped__")), None))
    for method in ("_apply_gate", "_apply_post_expert_norm"):
        names -= names_in(getattr(kind, method, None))
    makers = [vars(base).get("__init__") for base in kind.__mro__]
    assigned = [name for each in makers for name in (*names_in(each), *names_in(each, unwraps=False))]
    names.update(name for name in (*dir(kind), *assigned) if name.startswith(_FLAG_PREFIXES))
    return frozenset(names.difference(dir(torch.nn.Module)))  # A call such as x.to() leaves its name too.
