"""PyTorch's own norms, given channels-last activations in the form that their fast kernels take."""

from typing import Any

import torch
from torch import Tensor, nn

from gpurt.torch import calls
from gpurt.torch.calls import INTERNALS
from gpurt.torch.ops.relayout import has_channels_last, relayout

_COPIES = "needs its channels first, and gets them from gpurt's faster copy"
HOW: dict[type, str] = {
    nn.GroupNorm: _COPIES,
    nn.InstanceNorm3d: _COPIES,
    nn.BatchNorm3d: "sees its input as images, for which PyTorch has channels-last kernels",
}


def methods(stock: Any) -> dict[Any, Any]:
    def channels_first(self: Any, input: Tensor) -> Tensor:
        return stock.forward(self, relayout(input, False) if _gains(input) else input)

    if stock is not nn.BatchNorm3d:
        return {"forward": channels_first}
    # Unless its check can be replaced it refuses four axes, and then it runs as it did.
    return {"forward": _as_images, INTERNALS.check_rank: lambda self, input: None} if INTERNALS.check_rank else {}


def _as_images(self: Any, input: Tensor) -> Tensor:
    if input.ndim != 5:
        raise ValueError(f"expected 5D input (got {input.ndim}D input)")
    if not _gains(input):
        return nn.BatchNorm3d.forward(self, input)
    # After an ordinary view of the result, an activation in place would have to copy its gradient.
    return INTERNALS.untracked_view(nn.BatchNorm3d.forward(self, input.flatten(2, 3)), input.shape)


def _gains(input: Tensor) -> bool:
    """Whether another form of this input is faster. Under torch.compile, a norm is fused in any layout."""
    is_plain = not torch.compiler.is_compiling() and type(input) is Tensor and input.is_cuda and input.ndim == 5
    return is_plain and input.dtype in calls.FLOATS and has_channels_last(input) and not calls.is_transformed(input)
