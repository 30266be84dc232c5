"""RMS norms that reach each of the forward pass's paths."""

import functools

from gpurt.dispatch.examples import Example, Examples
from gpurt.dtypes import BFLOAT16, FLOAT32
from gpurt.families.norms import examples
from gpurt.ops.rms_norm.problem import describe


def _to_check(small: bool) -> list[Example]:
    example, pixels = functools.partial(examples.example, describe, activation="silu"), 100 if small else 20000
    return [
        example("channels last", BFLOAT16, {"x": (2, pixels, 96), "weight": (96,)}),
        example("channels first", FLOAT32, {"x": (2, 96, pixels), "scale": (2, 96, 1), "shift": (1, 96, 1)}, axis=1),
    ]


EXAMPLES = Examples(_to_check, lambda device: examples.typical(device, (1, 4, 480, 832, 96), axis=-1))
