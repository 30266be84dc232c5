"""Runs a model's convolutions, on gpurt's kernels or PyTorch's."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gpurt import private
from gpurt.torch import calls
from gpurt.torch.accelerate import availability, entering, layer_tuning, orders, regions, switching, tensors
from gpurt.torch.accelerate.layer_tuning import Layer
from gpurt.torch.accelerate.overriding import override
from gpurt.torch.accelerate.regions import Forward
from gpurt.torch.calls import INTERNALS
from gpurt.torch.ops import conv3d as ops
from gpurt.torch.ops.conv3d import Convolution

# The positional parameters and defaults of PyTorch's two functions, which ours share.
_DIRECT, _TRANSPOSED = (
    {
        name: each.default
        for name, each in inspect.signature(function).parameters.items()
        if each.kind < each.KEYWORD_ONLY
    }
    for function in (ops.conv3d, ops.conv_transpose3d)
)


def is_plain_convolution(module: nn.Module) -> bool:
    """Whether it computes what ``Conv3d`` or ``Conv2d`` does."""
    return is_plain_class(switching.stock_class(module))


@functools.cache
def is_plain_class(stock: type) -> bool:
    base, hook = nn.Conv3d if issubclass(stock, nn.Conv3d) else nn.Conv2d, INTERNALS.convolve
    return issubclass(stock, base) and all(
        getattr(stock, name) is getattr(base, name) for name in ("forward", hook) if name
    )


def methods(stock: Any) -> dict[str, Forward]:
    if is_plain_class(stock) and INTERNALS.convolve:
        return through_hook(stock)
    torch.compiler.assume_constant_result(_serves_graphs)
    if stock.forward is nn.ConvTranspose3d.forward:
        return override(stock, "forward", _run_transposed, _transposed_in_graph)
    hook = INTERNALS.convolve
    if hook and issubclass(stock, nn.Conv3d) and getattr(stock, hook) is getattr(nn.Conv3d, hook):
        return override(stock, "forward", _redirected) | override(stock, hook, getattr(stock, hook), _direct_in_graph)
    return override(stock, "forward", _redirected)


def through_hook(stock: Any) -> dict[str, Forward]:
    """Overrides the method in which PyTorch's layers convolve, if this PyTorch has it."""
    if not (hook := INTERNALS.convolve):
        return {}
    torch.compiler.assume_constant_result(_serves_graphs)
    own = getattr(stock, hook)

    def fast(self: Any, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        ours = functools.partial(_planar if w.ndim == 4 else ops.convolve, options=(options := options_of(self)))
        return _as_layer(ours, functools.partial(own, self), (x, w, bias), options)

    def convolve(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return entering.run_layer(self, fast, own, input, weight, bias)

    return override(stock, hook, convolve, _direct_in_graph if issubclass(stock, nn.Conv3d) else None)


def _direct_in_graph(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _gains_in_graph(input, weight, bias, self.groups):
        return _in_graph(functools.partial(ops.convolve, options=options_of(self)), input, weight, bias)
    return getattr(self.stock_class, INTERNALS.convolve or "")(self, input, weight, bias)


def _transposed_options(layer: Any) -> tuple[Any, ...]:
    return layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation


def _run_transposed(self: Any, input: Tensor, output_size: Any = None) -> Tensor:
    if output_size is not None or self.padding_mode != "zeros":
        return _redirected(self, input, output_size)
    return entering.run_layer(self, _transposed, _transposed_in_pytorch, input, self.weight, self.bias)


def _transposed(layer: Any, *operands: Any) -> Tensor:
    ours = functools.partial(ops.convolve_transposed, options=(options := _transposed_options(layer)))
    return _as_layer(ours, functools.partial(_transposed_in_pytorch, layer), operands, _hashable(list(options)))


def _transposed_in_pytorch(layer: Any, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return torch.conv_transpose3d(x, w, bias, *_transposed_options(layer))


def _transposed_in_graph(self: Any, input: Tensor, output_size: Any = None) -> Tensor:
    if output_size is not None or self.padding_mode != "zeros":
        return self.stock_class.forward(self, input, output_size)
    operands = input, self.weight, self.bias
    if _gains_in_graph(*operands, self.groups):
        return _in_graph(functools.partial(ops.convolve_transposed, options=_transposed_options(self)), *operands)
    return _transposed_in_pytorch(self, *operands)


def _redirected(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A subclass may reach the convolution by any route, so the call itself is caught."""
    with _Redirect(self):
        return self.stock_class.forward(self, *args, **kwargs)


class _Redirect(TorchFunctionMode):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func is not torch.conv3d and func is not torch.conv_transpose3d:
            return func(*args, **(kwargs or {}))
        defaults = _DIRECT if func is torch.conv3d else _TRANSPOSED
        given = {**defaults, **dict(zip(defaults, args, strict=False)), **(kwargs or {})}
        x, w, bias, *options = map(_hashable, given.values())
        if func is torch.conv3d:
            ours = functools.partial(ops.convolve, options=Convolution(*options))
        else:
            ours = functools.partial(ops.convolve_transposed, options=options)

        def own(layer: nn.Module, *operands: Any) -> Tensor:
            return func(*operands, *options)

        def fast(layer: nn.Module, *operands: Any) -> Tensor:
            return _as_layer(ours, functools.partial(own, layer), operands, (func, *options))

        if not all(type(each) in calls.PLAIN for each in (w, bias) if each is not None):
            return func(*args, **(kwargs or {}))
        return entering.run_layer(self._layer, fast, own, x, w, bias, part=(w.shape, *options))


def options_of(layer: Any) -> Convolution:
    """A ``Conv2d`` is a ``Conv3d`` whose filter is one frame deep."""
    stride, padding, dilation = layer.stride, layer.padding, layer.dilation
    if layer.padding_mode != "zeros" and (sides := private.explicit_padding(layer)):  # PyTorch then ignores padding.
        padding = padding_pairs(sides)
    if isinstance(layer, nn.Conv2d):
        stride, dilation = (1, *_pair(stride)), (1, *_pair(dilation))
        padding = padding if isinstance(padding, str) else (0, *_pair(padding))
    return Convolution(_hashable(stride), _hashable(padding), _hashable(dilation), layer.groups, layer.padding_mode)


def padding_pairs(sides: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """PyTorch's ``pad`` lists the last axis first. gpurt takes a (before, after) pair for each axis in order."""
    return tuple([(sides[at], sides[at + 1]) for at in range(len(sides) - 2, -1, -2)])


def _pair(value: Any) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else tuple(value) * (2 // len(value))


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _planar(x: Tensor, w: Tensor, bias: Tensor | None, options: Convolution, last: bool) -> Tensor:
    y = ops.convolve(x.unsqueeze(2), w.unsqueeze(2), bias, options, last)
    return INTERNALS.untracked_view(y, (*y.shape[:2], *y.shape[3:]))


def _fits(x: Tensor, w: Tensor) -> bool:
    return x.ndim == w.ndim and calls.autocast_type(x) is calls.autocast_type(w)


def _as_layer(ours: Layer, theirs: Layer, operands: Any, options: Any) -> Tensor:
    """``ours`` also takes ``last``, the order of its result."""
    (x, w, _), last = operands, regions.current().order != orders.FIRST
    if not tensors.is_plain(w) or not _fits(x, w):
        return theirs(*operands)
    if not last and w.ndim == 4:  # A Conv2d gains only by keeping its channels last.
        return layer_tuning.run_lost(theirs, operands)
    guess = functools.partial(_is_likely_faster, x, w, x.shape[1] // max(w.shape[1], 1))
    return layer_tuning.run(functools.partial(ours, last=last), theirs, operands, (options, w.shape, last), guess)


def _gains_in_graph(x: Tensor, w: Tensor, bias: Tensor | None, groups: int) -> bool:
    if not layer_tuning.can_serve([x, w] if bias is None else [x, w, bias]) or not _fits(x, w):
        return False
    return (not x.is_cuda or _is_likely_faster(x, w, groups)) and _serves_graphs(x.device)


def _serves_graphs(device: torch.device) -> bool:
    """An export must run without gpurt. Dynamo calls this, because in some versions it traces is_exporting as true."""
    return not torch.compiler.is_exporting() and (device.type == "cpu" or availability.has_kernels(device))


def _in_graph(ours: Layer, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """Under ``torch.compile``, which fuses the changes of order with the layers beside them."""
    y = ours(x.contiguous(memory_format=torch.channels_last_3d), w, bias, last=True)
    if orders.is_last(x) or orders.is_last(w):
        return y
    return y.clone(memory_format=torch.contiguous_format)  # contiguous() would keep the strides of a single channel.


def _is_likely_faster(x: Tensor, w: Tensor, groups: int) -> bool:
    """The rule for when nothing may be timed: gpurt runs if its Hopper kernels serve."""
    on_hopper = not torch.version.hip and torch.cuda.get_device_properties(x.device).major == 9
    is_depthwise = groups > 1 and w.shape[1] == 1
    return on_hopper and calls.autocast_type(x) is not torch.float32 and not is_depthwise


def convolve(
    layer: Any,
    x: Tensor,
    *,
    padding: Any = None,
    padding_mode: Any = None,
    upsample: Any = 1,
    history: Tensor | None = None,
    residual: Tensor | None = None,
    filters: slice | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The layer with what a block puts round it, channels-last. A ``Conv2d`` is applied to each frame.

    ``padding`` and ``padding_mode`` replace the layer's. ``out`` takes some of its ``filters``, without gradients.
    """
    w, bias, options = layer.weight, layer.bias, options_of(layer)
    if residual is not None and residual.dtype is not calls.autocast_type(x):  # PyTorch would promote their sum.
        y = convolve(layer, x, padding=padding, padding_mode=padding_mode, upsample=upsample, history=history)
        return y + orders.channels_last(residual)
    options = options._replace(
        padding=options.padding if padding is None else _hashable(padding),
        padding_mode=_hashable(padding_mode) or options.padding_mode,
        upsample=_hashable(upsample),
    )
    w = w.unsqueeze(2) if w.ndim == 4 else w
    if filters:
        w, bias = w[filters], None if bias is None else bias[filters]

    def ours(x: Tensor, w: Tensor, bias: Any, history: Any, residual: Any) -> Tensor:
        return ops.convolve(x, w, bias, options, True, history, residual, out=out)

    def theirs(x: Tensor, w: Tensor, bias: Any, history: Any, residual: Any) -> Tensor:
        y = ops.in_pytorch(orders.channels_last(x), w, bias, options, history, residual)
        return orders.channels_last(y) if out is None else out.copy_(y)

    operands = x, w, bias, history, None if residual is None else orders.channels_last(residual)
    if not _fits(x, w):
        return theirs(*operands)
    key = options, w.shape, history is None, residual is None, out is None
    return layer_tuning.run(ours, theirs, operands, key, functools.partial(_is_likely_faster, x, w, layer.groups))
