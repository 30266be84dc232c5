"""gpurt's ops on PyTorch's tensors, with autograd, autocast, ``torch.compile`` and CUDA graphs.

They run on PyTorch's current stream and take their memory from its allocator, so they have no ``out`` or ``stream``.
Importing this module raises ModuleNotFoundError if PyTorch is not installed.
"""

import importlib.util

from gpurt import lazy

if not importlib.util.find_spec("torch"):
    raise ModuleNotFoundError("gpurt.torch needs PyTorch; install gpurt[torch]", name="torch")

with lazy.importing:
    # Python binds a subpackage to its parent only on its first import, so the function's name stays bound after this.
    from gpurt.torch.accelerate import accelerate
    from gpurt.torch.ops.attention import attention
    from gpurt.torch.ops.conv3d import conv3d, conv_transpose3d
    from gpurt.torch.ops.group_norm import group_norm
    from gpurt.torch.ops.matmul import matmul
    from gpurt.torch.ops.moe import moe
    from gpurt.torch.ops.quantize import quantize
    from gpurt.torch.ops.ragged_dot import ragged_dot
    from gpurt.torch.ops.rms_norm import rms_norm
    from gpurt.torch.ops.top_k import top_k
    from gpurt.torch.transformers import register_transformers

    # These two describe the ops above to PyTorch.
    importlib.import_module("gpurt.torch.flops")
    if importlib.import_module("torch.distributed").is_available():
        importlib.import_module("gpurt.torch.sharding")

__all__ = [
    "accelerate",
    "attention",
    "conv3d",
    "conv_transpose3d",
    "group_norm",
    "matmul",
    "moe",
    "quantize",
    "ragged_dot",
    "register_transformers",
    "rms_norm",
    "top_k",
]
