"""The host's side of the Hopper products that gather tokens in their loaders; see kernels_src/moe/tokens.cuh."""

import functools
from typing import NamedTuple, Self

from gpurt import symbols
from gpurt.families.structs import Scales
from gpurt.operands import CHUNK_BYTES, Spec
from gpurt.ops.moe.routing import Routing
from gpurt.ops.ragged_dot import hopper as ragged
from gpurt.runtime import View


class Tokens(NamedTuple):
    x: View
    of_slot: View
    row_chunks: int

    @classmethod
    def of(cls, x: View, route: Routing) -> Self:
        return cls(x, route.tokens, symbols.maximum(x.strides[0], 0) // CHUNK_BYTES)


_GATHERING = functools.partial(ragged.TiledKernel, "moe/hopper.cu", ragged.kernel_arguments(Tokens, scales=Scales))


def kernel(unfused: ragged.TiledKernel) -> ragged.TiledKernel:
    """The kernel's gathering form. Each block gathers its own tokens, so a cluster would share nothing."""
    return _GATHERING(unfused.shape._replace(cluster=1))


def can_gather(x: Spec) -> bool:
    """The loader copies whole chunks, and numbers them in 32 bits."""
    whole_chunks = x.is_chunked(1) and not x.shape[1] * x.dtype.itemsize % CHUNK_BYTES
    return whole_chunks and x.shape[0] * x.strides[0] < 2**32 * CHUNK_BYTES
