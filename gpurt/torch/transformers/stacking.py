"""Keeps the shapes of experts' scales when they are saved one by one. transformers 5.17 drops every axis of size 1."""

from typing import Any

from torch import Tensor
from transformers.core_model_loading import MergeModulelist, SplitModulelist, WeightConverter


class _Stack(MergeModulelist):  # type: ignore[misc]
    @property
    def reverse_op(self) -> Any:
        return _Unstack(self.dim)


class _Unstack(SplitModulelist):  # type: ignore[misc]
    def convert(self, stacks: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        first = next(iter(stacks.values()))
        shape = (first[0] if isinstance(first, list) else first).select(self.dim, 0).shape
        parts = super().convert(stacks, *args, **kwargs)
        return {key: part.reshape(shape) if part.ndim < len(shape) else part for key, part in parts.items()}


def keep_shapes(conversions: list[Any]) -> None:
    """Change the conversions that stack tensors, so that their reverse gives each tensor its shape back."""
    for each in conversions:
        if isinstance(each, WeightConverter):
            each.operations = [_Stack(step.dim) if type(step) is MergeModulelist else step for step in each.operations]
