"""Checks a convolution's arguments, and describes it. Past here, every array is indexed with its channels last."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from gpurt import dtypes, settings, symbols
from gpurt.dtypes import DType
from gpurt.layout import Ints, as_int
from gpurt.operands import FLOATS, MAX_EXTENT, ArrayOutput, Operand, Spec, check_type, checks, limits
from gpurt.ops.conv3d import geometry
from gpurt.ops.conv3d.geometry import Geometry, Padding, Phasing
from gpurt.runtime import Device, View, importing

_ACTIVATIONS = ("relu", "gelu", "silu")
_THIN_GROUP = 16  # channels times filters
_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 4, 1), (0, 4, 1, 2, 3)  # from the other order of the axes


class ConvOperands(NamedTuple):
    """Their axes are in the order that the caller's ``layout`` names."""

    x: View
    w: View
    bias: View | None
    residual: View | None

    def arrays(self) -> dict[str, View]:
        return checks.present(self._fields, self)


class Settings(NamedTuple):
    stride: Any
    padding: Any
    dilation: Any
    groups: int
    padding_mode: str
    layout: str
    activation: str | None
    precision: str

    @classmethod
    def of(cls, stride: Any, padding: Any, dilation: Any, groups: int, *others: Any) -> Self:
        """The caller's options, with plain integers and tuples so that they can be hashed."""
        given = {"stride": stride, "padding": padding, "dilation": dilation}
        sizes = [checks.frozen_integers(value, f"conv3d: {name}") for name, value in given.items()]
        return cls._make((*sizes, as_int(groups, "conv3d: groups"), *others))


class ConvProblem(NamedTuple):
    device: Device
    x: Spec  # these three as the caller indexes them
    w: Spec
    residual: Spec | None
    bias: Spec | None
    geometry: Geometry
    settings: Settings
    keeps_float32: bool = False  # whether the result is left in the type of the accumulator
    phasing: tuple[Phasing, ...] = ()  # Only hopper takes it, and only on operands that need no copy.

    @property
    def dtype(self) -> DType:
        return self.x.dtype

    @property
    def out_type(self) -> DType:
        return dtypes.FLOAT32 if self.keeps_float32 else self.dtype

    @property
    def tf32(self) -> bool:
        return self.settings.precision == "tf32"

    @property
    def replicates(self) -> bool:
        return self.settings.padding_mode == "replicate"

    @property
    def filters(self) -> int:
        return self.w.shape[0]

    @property
    def group_filters(self) -> int:
        return self.filters // self.settings.groups

    @property
    def group_channels(self) -> int:
        return self.spec(self.w).shape[4]

    @property
    def has_thin_groups(self) -> bool:
        """Whether a matrix unit would multiply little but padding."""
        return self.settings.groups > 1 and self.group_channels * self.group_filters <= _THIN_GROUP

    @property
    def pixels(self) -> Ints:
        """The result's samples, depth, height and width."""
        return self.x.shape[0], *(axis.outputs for axis in self.geometry)

    @property
    def output(self) -> ArrayOutput:
        shape = (*self.pixels, self.filters)
        named = _permuted(shape, _CHANNELS_FIRST) if self.settings.layout == "NCDHW" else shape
        return ArrayOutput(named, self.out_type, self.order_like(self.x), "residual")

    def order_like(self, given: Spec) -> Ints | None:
        """The memory order that has the channels first if ``given`` has, and otherwise last."""
        x, named_first = self.spec(given), self.settings.layout == "NCDHW"
        if x.shape[4] <= 1 or symbols.maximum(*x.shape[1:4]) <= 1:
            return None
        lies_first = any(abs(x.strides[4]) > abs(x.strides[axis]) and x.shape[axis] > 1 for axis in (3, 2, 1))
        return None if lies_first == named_first else _CHANNELS_FIRST if lies_first else _CHANNELS_LAST

    def spec(self, given: Spec) -> Spec:
        """``given``, indexed with its channels last. ``view`` does the same for an array."""
        return _with_channels_last(given, self.settings.layout)

    def view(self, given: View) -> View:
        return given.transpose(_CHANNELS_LAST) if self.settings.layout == "NCDHW" else given

    def options(self) -> dict[str, Any]:
        return self.settings._asdict()

    def fixed(self) -> dict[str, Any]:
        addends = {"bias": self.bias and self.bias.dtype, "residual": self.residual and self.residual.dtype}
        return {"the device": self.device, "w's shape": self.w.shape, "the dtype": self.dtype, **addends}

    def bucket(self) -> object:
        return [each and each.bucket() for each in self[1:5]], self.w.shape, self.settings

    def operands(self, make: Callable[[Spec], View]) -> ConvOperands:
        addends = (make(each) if each else None for each in (self.bias, self.residual))
        return ConvOperands(make(self.x), make(self.w), *addends)

    def __str__(self) -> str:
        shapes = f"{list(self.x.shape)} * {list(self.w.shape)} -> {list(self.output.shape)}"
        return f"{self.dtype} {self.settings.layout} {shapes} on {self.device}"


def _permuted(values: Ints, order: Ints) -> Ints:
    return tuple([values[axis] for axis in order])


def _with_channels_last(spec: Spec, layout: str) -> Spec:
    if layout == "NDHWC":
        return spec
    return spec._replace(shape=_permuted(spec.shape, _CHANNELS_LAST), strides=_permuted(spec.strides, _CHANNELS_LAST))


def describe(
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    residual: Operand | None = None,
    *,
    stride: Any = 1,
    padding: Padding = 0,
    dilation: Any = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str = "NDHWC",
    activation: str | None = None,
    precision: str = "highest",
) -> tuple[ConvProblem, ConvOperands]:
    operands = ConvOperands(
        importing.view(x, "conv3d: x"),
        importing.view(w, "conv3d: w"),
        None if bias is None else importing.view(bias, "conv3d: bias"),
        None if residual is None else importing.view(residual, "conv3d: residual"),
    )
    given = Settings.of(stride, padding, dilation, groups, padding_mode, layout, activation, precision)
    specs: list[Any] = [array and Spec.of(array) for array in operands]
    return checked(checks.common_device("conv3d", operands.arrays()), given, *specs), operands


def checked(device: Device, given: Settings, x: Spec, w: Spec, bias: Spec | None, residual: Spec | None) -> ConvProblem:
    dtype, activation = check_type("conv3d: x", x.dtype, FLOATS), given.activation
    for name, other in (("w", w), ("residual", residual)):
        if other and other.dtype is not dtype:
            raise TypeError(f"conv3d: x is {dtype} but {name} is {other.dtype}; convert one with astype")
    chosen = given._replace(
        padding_mode=settings.one_of(given.padding_mode, ("zeros", "replicate"), "conv3d: padding_mode"),
        layout=settings.one_of(given.layout, ("ndhwc", "ncdhw"), "conv3d: layout").upper(),
        activation=None if activation is None else settings.one_of(activation, _ACTIVATIONS, "conv3d: activation"),
        precision="tf32" if checks.permits_tf32("conv3d", given.precision) and dtype is dtypes.FLOAT32 else "highest",
    )
    if len(x.shape) != 5 or len(w.shape) != 5:
        raise ValueError(f"conv3d: x has shape {x.shape} and w {w.shape}, but each needs five axes")
    (_, *sizes, channels), (filters, *taps, group_channels) = (
        _with_channels_last(each, chosen.layout).shape for each in (x, w)
    )
    _check_channels(channels, filters, group_channels, chosen)
    if limits.exceeds(*x.shape, filters, math.prod(taps) * (group_channels + 8)):
        raise ValueError(
            f"conv3d: x is {x.shape} and w {w.shape}, but no axis, and no filter's size, may pass {MAX_EXTENT:,}"
        )
    axes = geometry.resolve(tuple(sizes), tuple(taps), chosen.stride, chosen.padding, chosen.dilation)
    problem = ConvProblem(device, x, w, residual, bias, axes, chosen)
    limits.check_elements("conv3d", limits.MAX_CONV_ELEMENTS, x=x.shape, w=w.shape, result=problem.output.shape)
    for name, addend, shape in (("bias", bias, (filters,)), ("residual", residual, problem.output.shape)):
        if addend and addend.shape != shape:
            raise ValueError(f"conv3d: {name} has shape {addend.shape}, and must be {shape}")
    if bias:
        check_type("conv3d: bias", bias.dtype, FLOATS)
    return problem


def _check_channels(channels: int, filters: int, group_channels: int, chosen: Settings) -> None:
    groups = chosen.groups
    if not 1 <= groups <= MAX_EXTENT or filters % groups:
        raise ValueError(f"conv3d: groups is {groups}, and must be a positive divisor of w's {filters} filters")
    if channels != groups * group_channels:
        takes = f"w takes {group_channels} in each of {groups} group(s), which is {groups * group_channels}"
        raise ValueError(f"conv3d: x has {channels} channels in layout {chosen.layout}, but {takes}")
