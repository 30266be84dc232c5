"""The graph of one call of cuDNN, and the engines that may run it."""

import math
from typing import NamedTuple

from gpurt import layout
from gpurt.dtypes import FLOAT32, DType
from gpurt.errors import UnsupportedError
from gpurt.families import cudnn
from gpurt.layout import TO_CHANNELS_LAST, Ints
from gpurt.libraries.cudnn_graph import Engine, Form, Graph
from gpurt.ops.conv3d.geometry import Geometry

# PyTorch bars these engines too. The first does not always repeat its bits, and the second can be wrong.
_FAULTY = {"y": 5, "x": 23}


class Convolution(NamedTuple):
    """Its tensors are dense, with their channels last, and its padding is zeros."""

    result: str  # "y", or "x" or "w" for that operand's gradient
    samples: int
    axes: Geometry
    channels: int
    filters: int
    groups: int
    dtype: DType
    tensor_cores: bool  # whether they are allowed
    addends: tuple[str, ...] = ()  # of y. The precompiled engines take ("bias",) and ("residual", "bias").

    def add_to(self, graph: Graph) -> None:
        sizes, taps, strides, dilations, before, after, _ = zip(*self.axes, strict=True)
        x = graph.memory("x", self._form((self.samples, self.channels, *sizes)))
        w = graph.memory("w", self._form((self.filters, self.channels // self.groups, *taps)))
        form = self._form((self.samples, self.filters, *(axis.outputs for axis in self.axes)))
        partial_sums = (graph.virtual(form._replace(dtype=FLOAT32)) for _ in self.addends)
        totals = [*partial_sums, graph.memory("y", form)]
        spacing = {"filter_strides": strides, "dilations": dilations, "pre_paddings": before, "post_paddings": after}
        graph.convolve(self.result, x, w, totals[0], **spacing)
        for index, name in enumerate(self.addends):
            addend = graph.memory(name, self._form((1, self.filters, 1, 1, 1)) if name == "bias" else form)
            graph.apply("ADD", totals[index], addend, into=totals[index + 1])

    def suits(self, engine: Engine) -> bool:
        if not self.addends and engine.number == _FAULTY.get(self.result):
            return False
        if "TENSOR_CORE" in engine.notes:
            return self.tensor_cores
        return not self.addends or self.dtype is FLOAT32  # The others may round the sum before they add to it.

    def _form(self, shape: Ints) -> Form:
        if math.prod(shape) > cudnn.MOST_ELEMENTS:
            raise UnsupportedError(f"w, or the input under one window, has over {cudnn.MOST_ELEMENTS:,} elements")
        return Form(shape, layout.dense_strides(shape, 1, TO_CHANNELS_LAST), self.dtype)
