"""Makes the masks that transformers' models ask for, without a dense tensor where a pattern says the same."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from gpurt import private
from gpurt.torch.transformers.attention import TAKES_SDPA_MASKS
from gpurt.torch.transformers.patterns import LazyMask, Pattern


class _Rule(NamedTuple):
    """What a mask function computes."""

    is_causal: bool = False
    reach: int | None = None  # A query sees so many keys before its own, and as many after unless it is causal.
    sequence_ids: Tensor | None = None


_CAUSAL, _BIDIRECTIONAL = _Rule(is_causal=True), _Rule()


def make_mask(*args: Any, config: Any = None, **options: Any) -> Tensor | None:
    """A model that is known to take sdpa's boolean mask gets its equal. Other models may extend or add to theirs."""
    if not TAKES_SDPA_MASKS.get(type(config)):
        return masking_utils.eager_mask(*args, config=config, **options)
    # These need their causal mask. Gemma 4 drops queries before its shared layers, and PaliGemma sets is_causal=False.
    if getattr(config, "num_kv_shared_layers", 0) or getattr(config, "use_bidirectional_attention", None) is True:
        options["allow_is_causal_skip"] = False
    if args or (pattern := _pattern(**options)) is None:
        return masking_utils.sdpa_mask(*args, config=config, **options)
    if pattern.window is None and pattern.kv_lengths is None and pattern.cu_seqlens is None:
        if pattern.key_mask is None and _may_skip(pattern, **options):
            return None
        if pattern.key_mask is not None and pattern.sizes[1] == 1 and not pattern.causal:
            return pattern.key_mask  # With one query it is the dense mask.
    return LazyMask.of(pattern, options.get("device", "cpu"))


def _may_skip(
    pattern: Pattern,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    **others: Any,
) -> bool:
    """Whether sdpa would get no mask either. Each layer then says for itself whether it is causal."""
    if pattern.causal == "bottom_right" or (local_size is not None and pattern.sizes[2] >= local_size):
        return False
    return allow_is_causal_skip or allow_is_bidirectional_skip


def _pattern(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **others: Any,
) -> Pattern | None:
    """The pattern of sdpa's mask for these arguments, or None if it may have none."""
    if use_vmap or isinstance(kv_offset, Tensor) or (rule := _rule(mask_function)) is None:
        return None
    if not (batch_size and q_length and kv_length):
        return None
    # A prefill may wait for the device to learn more. A decoding step never does.
    if isinstance(q_offset, Tensor):
        if q_offset.numel() != 1:
            return None
        if q_length > 1 and _can_read(q_offset):
            q_offset = int(q_offset)
    first = q_offset - kv_offset if kv_offset else q_offset
    pattern = _aligned(rule, (batch_size, q_length, kv_length), first, device)
    if pattern is None:
        return None
    if rule.sequence_ids is not None:
        is_square = q_length == kv_length and not isinstance(first, Tensor) and first == kv_offset == 0
        return _packed(pattern, rule.sequence_ids) if is_square and attention_mask is None else None
    return pattern if attention_mask is None else _padded(pattern, attention_mask, kv_offset)


def _can_read(tensor: Tensor) -> bool:
    return not is_tracing(tensor) and not tensor.is_meta


def _rule(function: Any) -> _Rule | None:
    """Recognise transformers' own mask functions. Those with arguments are closures, which dynamo cannot read."""
    if function is masking_utils.causal_mask_function:
        return _CAUSAL
    if function is masking_utils.bidirectional_mask_function:
        return _BIDIRECTIONAL
    if torch.compiler.is_dynamo_compiling():
        return None
    match private.mask_recipe(function):
        case "and_masks", {"mask_functions": (first, second)}:
            return _joined(first, second)
    return None


def _joined(first: Callable[..., Any], second: Callable[..., Any]) -> _Rule | None:
    match private.mask_recipe(first), private.mask_recipe(second):
        case ("sliding_window_overlay", {"sliding_window": int(size)}), _ if size > 0 and _rule(second) is _CAUSAL:
            return _Rule(True, size - 1)
        case ("sliding_window_bidirectional_overlay", {"sliding_window": int(size)}), _ if size >= 0:
            return _Rule(False, size) if _rule(second) is _BIDIRECTIONAL else None
        case (maker, arguments), ("packed_sequence_mask_function", {"packed_sequence_mask": ids}):
            # Positions count up by one within a sequence, so they are as far apart as indices are.
            rule = _rule(arguments.get("mask_function") if maker == "remap_positions_for_packed_sequence" else first)
            return rule._replace(sequence_ids=ids) if rule and rule.sequence_ids is None else None
    return None


def _aligned(rule: _Rule, sizes: tuple[int, int, int], first: int | Tensor, device: Any) -> Pattern | None:
    """Place the diagonal, given the index of the first query among the keys."""
    batch, queries, keys = sizes
    if not rule.is_causal:
        if rule.reach is None:
            return Pattern(sizes)
        if isinstance(first, Tensor) or first != 0:
            return None
        return Pattern(sizes, window=(rule.reach, rule.reach) if rule.reach < max(queries, keys) - 1 else None)
    window = (rule.reach, 0) if rule.reach is not None and rule.reach < keys - 1 else None
    if isinstance(first, Tensor):  # A static cache keeps its length on the device.
        lengths = torch.full((batch,), queries, dtype=torch.int32, device=device).add_(first)
        return Pattern(sizes, "bottom_right", window, kv_lengths=lengths)
    if not 0 <= first <= keys - queries:
        return None
    if first == 0 and queries > 1:  # cuDNN's backward pass takes a mask only with this diagonal.
        return Pattern(sizes, True, window)
    if first + queries < keys:
        lengths = torch.full((batch,), first + queries, dtype=torch.int32, device=device)
        return Pattern(sizes, "bottom_right", window, kv_lengths=lengths)
    return Pattern(sizes, "bottom_right" if queries > 1 or window else False, window)


def _padded(pattern: Pattern, padding: Tensor, kv_offset: int) -> Pattern | None:
    batch, queries, keys = pattern.sizes
    if padding.dtype is not torch.bool or padding.ndim != 2 or padding.shape[0] != batch:
        return None
    if kv_offset or padding.shape[1] != keys:
        # This also crops. A copy keeps its strides from step to step, so a compiled model is not compiled again.
        padding = torch.nn.functional.pad(padding, (-kv_offset, kv_offset + keys - padding.shape[1]))
    if queries > 1 and _can_read(padding):
        seen = padding.cpu().numpy()
        if seen[:, : queries if pattern.causal is True else keys].all():
            return pattern
        if pattern.causal != "bottom_right" and not (seen[:, 1:] > seen[:, :-1]).any():  # It is all on the right.
            return pattern._replace(kv_lengths=padding.sum(1, dtype=torch.int32))
    return pattern._replace(key_mask=padding.view(batch, 1, 1, keys))


def _packed(pattern: Pattern, sequence_ids: Tensor) -> Pattern | None:
    """The number of sequences decides a shape, so it must be known on the host."""
    if sequence_ids.shape != pattern.sizes[:2] or not _can_read(sequence_ids):
        return None
    ids = sequence_ids.cpu().numpy()
    steps = np.diff(ids, prepend=ids[:, :1] - 1)
    if (steps < 0).any():
        return None
    totals = np.append(np.flatnonzero(steps), ids.size)
    return pattern._replace(cu_seqlens=torch.tensor(totals, dtype=torch.int32, device=sequence_ids.device))
