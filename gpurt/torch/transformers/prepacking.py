"""Moves a tensor of MXFP4 codes between a checkpoint's order and the prepacked one.

A checkpoint's blocks are uint8 [..., k/32, 16], and prepacked ones are int8 [..., k/2]. PyTorch and accelerate convert
types in silence when they copy into a parameter, so it is the shape that keeps them from mixing the two orders.
"""

import torch
from torch import Tensor

from gpurt.operands import mxfp4
from gpurt.runtime import importing
from gpurt.runtime.arrays import tensors
from gpurt.runtime.core import current
from gpurt.torch import calls


def is_prepacked(codes: Tensor) -> bool:
    return codes.dtype is torch.int8


def suits(tensor: Tensor) -> bool:
    """Whether the device that holds this tensor reads prepacked codes faster."""
    return tensor.device.type in ("cpu", "cuda") and mxfp4.prepacks_on(tensors.device_of(tensor))


def prepacked(blocks: Tensor) -> Tensor:
    return blocks if is_prepacked(blocks) else _reordered(blocks.flatten(-2), torch.int8)


def restored(codes: Tensor) -> Tensor:
    return _reordered(codes, torch.uint8).unflatten(-1, (-1, mxfp4.BLOCK_BYTES)) if is_prepacked(codes) else codes


def _reordered(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """The result comes from PyTorch's allocator, which can then reuse the memory of the tensor that it replaces."""
    out = codes.new_empty(codes.shape, dtype=dtype)
    if not codes.is_meta:
        target, source = (importing.view(each, "MXFP4's blocks") for each in (out, codes))
        stream = calls.run(current.resolve, None, source.device, [source.memory])
        mxfp4.reorder(target, source, stream)
    return out
