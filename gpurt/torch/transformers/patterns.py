"""A mask in the terms of gpurt's attention, and the tensor that carries it through a model."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpurt import private

_HAS_NO_VALUES = "this attention mask is computed only when an ordinary op uses it; pass mask.clone() instead"


def _metadata() -> Iterator[Any]:
    """The attributes and methods that say nothing of a tensor's values. torch.compile reads many of them."""
    views = "T", "mT", "H", "mH", "data", "real", "imag"
    methods = "size", "dim", "numel", "stride", "storage_offset", "untyped_storage"
    for name in dir(Tensor):
        if inspect.isgetsetdescriptor(member := getattr(Tensor, name, None)):
            if name not in views:
                yield member.__get__
        elif name in methods or (name.lstrip("_").startswith("is_") and name != "is_nonzero"):
            yield member


_METADATA = frozenset(_metadata())


class Pattern(NamedTuple):
    """Which keys each query sees. ``sizes`` are the batch, the queries and the keys."""

    sizes: tuple[int, int, int]
    causal: bool | str = False
    window: tuple[int, int] | None = None
    key_mask: Tensor | None = None  # It is [batch, 1, 1, keys].
    kv_lengths: Tensor | None = None
    cu_seqlens: Tensor | None = None  # These count through the batch's rows, laid end to end.

    def to(self, device: torch.device) -> "Pattern":
        moved: list[Any] = [each.to(device) if isinstance(each, Tensor) else each for each in self]
        return Pattern(*moved)

    def dense(self, device: torch.device) -> Tensor:
        """The boolean mask [batch, 1, queries, keys] that says the same."""
        batch, queries, keys = self.sizes
        diagonal, columns = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
        ends = keys if self.kv_lengths is None else self.kv_lengths.view(batch, 1, 1, 1)
        if self.causal == "bottom_right":
            diagonal = diagonal + (ends - queries)
        seen = (columns < ends).expand(batch, 1, queries, keys).clone(memory_format=torch.contiguous_format)
        if self.causal:
            seen &= columns <= diagonal
        if self.window:
            seen &= (columns >= diagonal - self.window[0]) & (columns <= diagonal + self.window[1])
        if self.key_mask is not None:
            seen &= self.key_mask
        if self.cu_seqlens is not None:
            tokens = torch.arange(batch * keys, dtype=self.cu_seqlens.dtype, device=device).view(batch, 1, 1, keys)
            sequences = torch.searchsorted(self.cu_seqlens, tokens, right=True)
            seen &= sequences == sequences.mT
        return seen


class LazyMask(Tensor):
    """A dense boolean mask that takes no memory until something other than gpurt's attention uses its values.

    From then on it stands for that dense tensor alone, since whatever asked for it may also write to it.
    """

    pattern: Pattern
    filled: Tensor | None  # Its own memory as a plain tensor, if that holds its values.
    made: Tensor | None

    @staticmethod
    def of(pattern: Pattern, device: torch.device | str) -> Tensor:
        batch, queries, keys = pattern.sizes
        blank = torch.empty_strided((batch, 1, queries, keys), (0, 0, 0, 0), dtype=torch.bool, device=device)
        if type(blank) is not Tensor or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return pattern.dense(blank.device)  # An exporter's tensors cannot change their class.
        # A few functions, such as torch.tensor and vmap, bypass __torch_function__ and would read the blank.
        # A graph cannot forbid that, so it gets real values, which the compiler drops unless the mask leaves it.
        filled = pattern.dense(blank.device) if torch.compiler.is_compiling() else None
        if filled is None and not private.forbid_reading(torch, blank, _HAS_NO_VALUES):
            return pattern.dense(blank.device)
        mask = (blank if filled is None else filled).as_subclass(LazyMask)
        mask.pattern, mask.filled, mask.made = pattern, filled, None
        return mask

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            return Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]
        if args and isinstance(mask := args[0], LazyMask) and mask.made is None:
            if func is Tensor.contiguous:  # generate calls it, and the dense mask will be so.
                return mask
            if func is Tensor.to:  # The hooks of a device_map call it for every layer.
                before = torch.empty(0, dtype=torch.bool, device=mask.device)
                if (after := before.to(*args[1:], **kwargs)).dtype is torch.bool:
                    return mask if after is before else cls.of(mask.pattern.to(after.device), after.device)
        return func(*materialized(args), **{name: materialized(each) for name, each in kwargs.items()})


def materialized(value: Any) -> Any:
    """The value, with a dense tensor in place of each lazy mask."""
    if isinstance(value, LazyMask):
        if value.made is None:
            value.made = value.pattern.dense(value.device) if value.filled is None else value.filled
        return value.made
    return type(value)([materialized(each) for each in value]) if type(value) in (list, tuple) else value
