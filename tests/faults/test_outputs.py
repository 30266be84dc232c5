"""Every op refuses a bad ``out`` and a closed operand before it writes anything."""

import numpy as np
import pytest
from support import BF16, broadcast, normal

import gpurt as rt
from gpurt.catalog import OPS
from gpurt.operands.scaled import Assembler

ROOM = 1 << 16  # bytes behind each operand, enough for any result
X, W, HEADS = (1, 4, 4, 4, 16), (16, 3, 3, 3, 16), (1, 2, 40, 32)

# For each op: its operands' shapes, or their values, and then its other arguments.
CALLS = {
    "ragged_dot": ([(104, 64), (4, 64, 64), np.int32([1, 2, 3, 4])], [], {}),
    "moe": ([(52, 64), (4, 64, 128), (4, 64, 64), np.ones((52, 2), int), np.ones((52, 2), np.float32)], [], {}),
    "matmul": ([(8, 64), (64, 64)], [], {}),
    "quantize": ([(130, 64)], ["float8_e4m3fn"], {}),
    "conv3d": ([X, W], [], {"padding": 1}),
    "conv3d_backward_data": ([X, W], [X], {"padding": 1}),
    "conv3d_backward_weight": ([X, X], [W], {"padding": 1}),
    "attention": ([HEADS] * 3, [], {"return_stats": True}),
    "attention_backward": ([*[HEADS] * 5, np.full(HEADS[:3], 9, np.float32)], [], {}),
    "top_k": ([(3, 128)], [8], {}),
    "group_norm": ([X], [4], {"out_dtype": "float16"}),  # In its own type a result may replace x.
    "rms_norm": ([X], [], {"out_dtype": "float16"}),
}


def arrays_of(result):
    if isinstance(result, rt.Scaled):
        return [result.data, result.scale]
    return result if isinstance(result, tuple) else [result]


class Call:
    """It has already run with ``out``, so its script meets each bad call first."""

    def __init__(self, name, device):
        self.name, (given, self._arguments, self._options) = name, CALLS[name]
        if "attention" in name and not device.internal.is_host:
            self._options = self._options | {"impl": "portable"}
        self.values = [each if isinstance(each, np.ndarray) else normal(each, BF16) for each in given]
        self.operands = [device.allocate(ROOM).view(each.shape, each.dtype) for each in self.values]
        for operand, value in zip(self.operands, self.values, strict=True):
            operand.copy_from(value)
        self.parts = [device.allocate(ROOM).view(each.shape, each.dtype) for each in arrays_of(self.run(None))]
        for _ in range(3):
            self.run(self.parts)

    def run(self, parts):
        if parts and self.name == "quantize":
            parts = [Assembler(None)(parts)]  # Scaled itself would refuse some of these.
        out = parts and (tuple(parts) if len(parts) > 1 else parts[0])
        return getattr(rt, self.name)(*self.operands, *self._arguments, **self._options, out=out)

    def refuses(self, index, part, reason):
        with pytest.raises(ValueError, match=reason):
            self.run([part if place == index else each for place, each in enumerate(self.parts)])


def test_every_op_is_here():
    assert CALLS.keys() == OPS.keys()


@pytest.fixture(params=CALLS)
def call(request, device):
    return Call(request.param, device)


def test_a_bad_out_is_refused(call):
    for index, part in enumerate(call.parts):
        for other in (*call.operands, *call.parts[:index], *call.parts[index + 1 :]):
            call.refuses(index, rt.Buffer(other.internal.memory).view(part.shape, part.dtype), "overlaps")
        read_only = part[...]
        read_only.internal.writable = False
        call.refuses(index, read_only, "read-only")
        call.refuses(index, part[None], "has shape")
        if part.ndim:
            call.refuses(index, part[..., 1:], "has shape")
            call.refuses(index, broadcast(part[..., :1], part.shape), "share memory")
    for operand, value in zip(call.operands, call.values, strict=True):
        assert operand.numpy().tobytes() == value.tobytes()


def test_a_closed_array_is_refused(call):
    for arrays in (call.operands, call.parts):
        for index, array in enumerate(arrays):
            closed = rt.Buffer(array.internal.memory.part(array.ptr, ROOM))
            arrays[index] = closed.view(array.shape, array.dtype)
            closed.close()
            with pytest.raises(ValueError, match="Buffer is closed"):
                call.run(call.parts)
            arrays[index] = array
