"""What a block's replacement is made of. Each function is differentiable, and runs only inside a region."""

from gpurt.torch.accelerate.convolutions import convolve, padding_pairs
from gpurt.torch.accelerate.norms import activation_of, group_norm, is_plain_norm, rms_norm
from gpurt.torch.accelerate.orders import channels_last

__all__ = [
    "activation_of",
    "channels_last",
    "convolve",
    "group_norm",
    "is_plain_norm",
    "padding_pairs",
    "rms_norm",
]
