"""How large a problem may be; see docs/limits.md. A broadcast or empty operand costs nothing, whatever its shape."""

import math

from gpurt.layout import Ints

MAX_EXTENT = 2**31 - 2**16  # Kernels count along one axis in 32 bits, with room to round up.
MAX_ELEMENTS = 2**40  # more than any device holds
MAX_CONV_ELEMENTS = 2**36  # a convolution is planned slab by slab
MAX_SLABS, MAX_LAUNCHES = 2**12, 2**15  # of one convolution
MAX_GROUPS = 2**22  # the sort of a layer's pairs packs an expert and a position into 32 bits
MAX_HEAD = 2**12  # each size of head has its own kernels


def exceeds(*extents: int) -> bool:
    """Whether any is too long for one axis."""
    return any(extent > MAX_EXTENT for extent in extents)


def check_elements(op: str, most: int = MAX_ELEMENTS, /, **shapes: Ints) -> None:
    """An empty axis counts as 1, since planning still walks the others."""
    for name, shape in shapes.items():
        if math.prod(filter(None, shape)) > most:
            raise ValueError(
                f"{op}: {name.replace('result', 'the result')} has shape {shape}, "
                f"but its nonzero extents may multiply to at most {most:,}; work on it in parts"
            )
