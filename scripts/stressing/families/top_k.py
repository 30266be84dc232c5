"""top_k on short rows, and on rows so long that they take two launches. Both are full of ties."""

from functools import partial

import gpurt as rt
from stressing import references
from stressing.family import Family, integers

FAMILIES = {
    "top_k": Family(
        lambda rng, size: integers(rng, (size, 128), most=100),
        partial(rt.top_k, k=8),
        partial(references.top_k, k=8),
        4,
    ),
    "top_k_long": Family(
        lambda rng, size: integers(rng, (2, 20_000 + 8 * size), most=100),
        partial(rt.top_k, k=50, largest=False),
        partial(references.top_k, k=50, largest=False),
        1,
    ),
}
