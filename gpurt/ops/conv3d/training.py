"""A layer's two passes in training, each as one call, since the host's time limits all but the largest layers.

Arrays are indexed NCDHW. The weights may be of a wider type than x, as they are under autocast.
"""

from typing import Any, NamedTuple

from gpurt.dispatch import Op
from gpurt.dispatch.calls import Arguments, CallPath
from gpurt.dispatch.reading import Constant
from gpurt.dispatch.scripts import Call, Work
from gpurt.dtypes import DType, resolve
from gpurt.layout import TO_CHANNELS_LAST
from gpurt.operands import CHUNK_BYTES, ArrayOutput, Spec, checks
from gpurt.operands.outputs import TupleOutput
from gpurt.ops.conv3d import CONV3D, CONV3D_BACKWARD_DATA, CONV3D_BACKWARD_WEIGHT, bias_gradient, problem, slabs
from gpurt.runtime import Queue, View, copies, importing, views


class Options(Constant):
    """A layer's keywords for conv3d. A transposed layer is that convolution's data gradient. Make each once."""

    def __init__(self, is_transposed: bool, **keywords: Any) -> None:
        self.is_transposed, self.keywords = is_transposed, keywords


class Wanted(NamedTuple):
    """The memory orders and types of the gradients. An order is None where no gradient is needed."""

    x_is_last: bool | None
    w_is_last: bool | None
    w_type: Any
    bias_type: Any  # None if the bias needs no gradient


def _output(shape: tuple[int, ...], dtype: DType, is_last: bool) -> ArrayOutput:
    return ArrayOutput(shape, dtype, TO_CHANNELS_LAST if is_last else None)


def _views(**given: Any) -> dict[str, View]:
    return {name: importing.view(each, f"conv3d: {name}") for name, each in given.items() if each is not None}


def _run(op: Op[Any, Any], out: View, stream: Queue, *operands: Any, **options: Any) -> None:
    described, arrays = op.describe(*operands, **options)
    if out.size:
        op.choose(described, op.request(None), stream).runner(arrays, out, stream)


def _call(inputs: dict[str, View], results: dict[str, ArrayOutput], out: Any, run: Any) -> Call:
    device, names = checks.common_device("conv3d", inputs), tuple(results)
    work = Work(lambda parts, stream: run(dict(zip(names, parts, strict=True)), stream), not device.internal.is_host)
    return Call("conv3d", device, inputs, TupleOutput(names, tuple(results.values())), out, lambda stream: work)


def _prepare_forward(varying: Arguments, fixed: Arguments) -> Call:
    """It gives y, and then w in x's type if that differs. The backward pass reads the same copy.

    ``shape`` is y's if the layer is transposed, and otherwise None.
    """
    (x, residual, shape, out), (w, bias, options, precision, is_last) = varying, fixed
    given, keywords = _views(x=x, w=w, bias=bias, residual=residual), {**options.keywords, "precision": precision}
    x, w, addends = given["x"], given["w"], (given.get("bias"), given.get("residual"))
    if not options.is_transposed:
        specs: list[Any] = [Spec.of(x), Spec.dense(w.shape, x.dtype), *(each and Spec.of(each) for each in addends)]
        shape = problem.checked(x.device, problem.Settings(**keywords).frozen(), *specs).output.shape
    results = {"y": _output(shape, x.dtype, is_last)}
    if w.dtype is not x.dtype:
        results["w"] = _output(w.shape, x.dtype, is_last=True)

    def run(parts: dict[str, View], stream: Queue) -> None:
        if "w" in parts:
            copies.copy(parts["w"], w, stream)
        if options.is_transposed:
            _run(CONV3D_BACKWARD_DATA, parts["y"], stream, x, parts.get("w", w), shape, bias=addends[0], **keywords)
        else:
            _run(CONV3D, parts["y"], stream, x, parts.get("w", w), *addends, **keywords)

    return _call(given, results, out, run)


def _prepare_backward(varying: Arguments, fixed: Arguments) -> Call:
    """It gives those of the gradients of x, w and the bias that are wanted, in that order."""
    (dy, x, out), (w, options, precision, wanted) = varying, fixed
    given, keywords = _views(dy=dy, x=x, w=w), {**options.keywords, "precision": precision}
    (dy, x, w), results = given.values(), {}
    if wanted.x_is_last is not None:
        results["dx"] = _output(x.shape, x.dtype, wanted.x_is_last)
    if wanted.w_is_last is not None:
        results["dw"] = _output(w.shape, resolve(wanted.w_type), wanted.w_is_last)
    if wanted.bias_type is not None:
        results["d_bias"] = ArrayOutput(dy.shape[1:2], resolve(wanted.bias_type))

    def run(parts: dict[str, View], stream: Queue) -> None:
        shared = _with_channels_last(dy, stream) if "dx" in parts and "dw" in parts else dy
        if (dx := parts.get("dx")) and options.is_transposed:
            _run(CONV3D, dx, stream, shared, w, **keywords)
        elif dx:
            _run(CONV3D_BACKWARD_DATA, dx, stream, shared, w, x.shape, **keywords)
        if dw := parts.get("dw"):
            factors = (shared, x) if options.is_transposed else (x, shared)
            _run(CONV3D_BACKWARD_WEIGHT, dw, stream, *factors, w.shape, out_dtype=dw.dtype, **keywords)
        if (d_bias := parts.get("d_bias")) and d_bias.size:
            bias_gradient.sum_pixels(shared.transpose(TO_CHANNELS_LAST), d_bias, stream)

    return _call(given, results, out, run)


def _with_channels_last(dy: View, stream: Queue) -> View:
    """Both gradients need dy channels-last, so they share one copy. If dy is larger than a slab, each makes its own."""
    is_whole = dy.shape[1] * dy.itemsize % CHUNK_BYTES == 0
    if not is_whole or dy.strides[1] == dy.itemsize or dy.nbytes > slabs.SLAB_BYTES:
        return dy
    copies.copy(copy := views.new(stream, dy.shape, dy.dtype, TO_CHANNELS_LAST), dy, stream)
    return copy


def _preferences() -> tuple[Any, ...]:
    return (
        CONV3D.preferences.unchecked(),
        CONV3D_BACKWARD_DATA.preferences.unchecked(),
        CONV3D_BACKWARD_WEIGHT.preferences.unchecked(),
    )


FORWARD, BACKWARD = CallPath(_prepare_forward, _preferences), CallPath(_prepare_backward, _preferences)
