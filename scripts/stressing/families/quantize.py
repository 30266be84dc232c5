"""quantize, on values whose codes and scales can be checked exactly."""

import gpurt as rt
from stressing import references
from stressing.family import BF16, BLOCK, Family, Generator, integers
from stressing.references import Values


def _matrix(rng: Generator, size: int) -> list[Values]:
    (x,) = integers(rng, (128 + size, 2 * BLOCK), most=7)
    x[:, ::32] = 7  # Every scale is then a power of two, and nothing rounds in fp8.
    return [x * (2.0 ** rng.integers(-2, 3, (len(x), 1))).astype(BF16)]


FAMILIES = {
    "quantize": Family(_matrix, lambda x: rt.quantize(x, "float8_e4m3fn"), references.quantize, 4),
    "quantize_blocks": Family(
        _matrix, lambda x: rt.quantize(x, "float8_e4m3fn", block=(1, BLOCK)), references.quantize_blocks, 2
    ),
    "quantize_mxfp4": Family(_matrix, lambda x: rt.quantize(x, "mxfp4"), references.quantize_mxfp4, 2),
}
