"""Group norms that reach each of the forward pass's paths."""

import functools

from gpurt.dispatch.examples import Example, Examples
from gpurt.dtypes import BFLOAT16, FLOAT32
from gpurt.families.norms import examples
from gpurt.ops.group_norm.problem import describe


def _to_check(small: bool) -> list[Example]:
    example, side = functools.partial(examples.example, describe, activation="silu"), 8 if small else 64
    last, first = {"x": (2, 3, side, side, 128)}, {"x": (2, 6, 3, side, side)}
    return [
        example("channels last", BFLOAT16, last | {"weight": (128,), "bias": (128,)}, groups=32),
        example("scale and shift", BFLOAT16, last | {"scale": (2, 3, 4, 2, 128), "shift": (2, 1, 2, 4, 128)}, groups=8),
        example("channels first", FLOAT32, first | {"weight": (6,)}, groups=2, layout="NCDHW"),
    ]


EXAMPLES = Examples(_to_check, lambda device: examples.typical(device, (1, 17, 256, 256, 128), groups=32))
