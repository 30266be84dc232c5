"""gpurt's ops as PyTorch's: on tensors, with autograd, autocast, ``torch.compile`` and CUDA graphs."""

import importlib.util

from gpurt import lazy

if not importlib.util.find_spec("torch"):
    raise ModuleNotFoundError("gpurt.torch needs PyTorch; install gpurt[torch]", name="torch")

with lazy.importing:
    from gpurt.torch.attending import attention
    from gpurt.torch.convolutions import conv3d, conv_transpose3d
    from gpurt.torch.experts import moe
    from gpurt.torch.layers import accelerate
    from gpurt.torch.products import matmul
    from gpurt.torch.ragged import ragged_dot
    from gpurt.torch.selecting import top_k
    from gpurt.torch.transformers import register_transformers

__all__ = [
    "accelerate",
    "attention",
    "conv3d",
    "conv_transpose3d",
    "matmul",
    "moe",
    "ragged_dot",
    "register_transformers",
    "top_k",
]
