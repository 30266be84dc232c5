"""PyTorch's own norms, given channels-last activations in the form that their fast kernels take."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from gpurt.torch import calls, layouts

_COPIES = "needs its channels first, and gets them from gpurt's faster copy"
HOW: dict[type, str] = {
    nn.GroupNorm: _COPIES,
    nn.InstanceNorm3d: _COPIES,
    nn.BatchNorm3d: "sees its input as images, for which PyTorch has channels-last kernels",
}


def methods(stock: type) -> dict[str, Any]:
    if stock is nn.BatchNorm3d:
        return {"forward": _as_images, "_check_input_dim": lambda self, input: None}
    return {"forward": _channels_first}


def _channels_first(self: Any, input: Tensor) -> Tensor:
    return self._stock.forward(self, layouts.relayout(input, False) if _gains(input) else input)


def _as_images(self: Any, input: Tensor) -> Tensor:
    nn.BatchNorm3d._check_input_dim(self, input)
    if not _gains(input):
        return nn.BatchNorm3d.forward(self, input)
    # After an ordinary view of the result, an activation in place would have to copy its gradient.
    return torch.ops.aten._unsafe_view.default(nn.BatchNorm3d.forward(self, input.flatten(2, 3)), input.shape)


def _gains(input: Tensor) -> bool:
    """Under torch.compile, a norm is fused in any layout."""
    is_plain = not torch.compiler.is_compiling() and type(input) is Tensor and input.is_cuda and input.ndim == 5
    return is_plain and input.dtype in calls.FLOATS and layouts.has_channels_last(input) and not calls.is_transformed()
