"""Replacements for the blocks of well-known video and 3-D models, whose libraries gpurt never imports.

Between two convolutions, a replacement reads an activation at most twice, writes it once, and keeps it channels-last.
"""

from typing import Any

from torch import nn

from gpurt.bounded import Bounded
from gpurt.torch.accelerate.blocks import cogvideo, hunyuan, ltx, proof, segresnet, twins, wan
from gpurt.torch.accelerate.blocks.block import Block
from gpurt.torch.accelerate.switching import stock_class

__all__ = ["Block", "find", "refusal"]

_LIBRARIES = {"diffusers": cogvideo.BLOCKS | hunyuan.BLOCKS | ltx.BLOCKS | wan.BLOCKS, "monai": segresnet.BLOCKS}
_verdicts: Bounded[Any, str | None] = Bounded(1024)  # by the signature of a block's twin


def find(stock: type) -> Block | None:
    """What gpurt knows about exactly this class."""
    return _LIBRARIES.get(stock.__module__.partition(".")[0], {}).get(stock.__name__)


def refusal(module: nn.Module) -> str | None:
    """Why this switched block, as it is now, must run its own forward, or None if its replacement is proven."""
    if (block := find(stock_class(module))) is None:
        return "is not a block that gpurt knows"
    if (signature := twins.signature(module)) not in _verdicts:
        _verdicts[signature] = proof.refusal(module, block)
    return _verdicts[signature]
