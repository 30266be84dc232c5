"""Checks and describes a convolution. Past here, arrays are indexed with channels last."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from gpurt import dtypes, settings, symbols
from gpurt.dtypes import DType
from gpurt.layout import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, Ints, as_int
from gpurt.operands import FLOATS, MAX_EXTENT, ArrayOutput, Operand, Spec, activations, check_type, checks, limits
from gpurt.operands.activations import Activation
from gpurt.ops.conv3d import geometry
from gpurt.ops.conv3d.geometry import Geometry, Modes, Phasing
from gpurt.runtime import Device, View, importing

_THIN_GROUP = 16  # channels times filters


class ConvOperands(NamedTuple):
    """Their axes are in the order that the caller's ``layout`` names."""

    x: View
    w: View
    bias: View | None
    residual: View | None
    history: View | None = None

    def arrays(self) -> dict[str, View]:
        return checks.present(self._fields, self)


class Settings(NamedTuple):
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    padding_mode: Any = "zeros"
    layout: str = "NDHWC"
    activation: Activation = None
    precision: str = "highest"
    upsample: Any = 1

    def frozen(self) -> Self:
        """With plain integers and tuples, so that it can be hashed."""
        names = "stride", "padding", "dilation", "upsample"
        sizes = {name: checks.frozen_integers(getattr(self, name), f"conv3d: {name}") for name in names}
        return self._replace(**sizes, groups=as_int(self.groups, "conv3d: groups"))


class ConvProblem(NamedTuple):
    device: Device
    x: Spec  # these three as the caller indexes them
    w: Spec
    residual: Spec | None
    bias: Spec | None
    geometry: Geometry  # of the history followed by x enlarged
    settings: Settings
    keeps_float32: bool = False  # whether the result is left in the type of the accumulator
    phasing: tuple[Phasing, ...] = ()  # Only hopper takes it, and only on operands that need no copy.
    history: Spec | None = None  # None if it has no frames.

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
    def modes(self) -> Modes:
        return geometry.modes_of(self.geometry)

    @property
    def upsamples(self) -> bool:
        return bool(self.settings.upsample != (1, 1, 1))

    @property
    def history_frames(self) -> int:
        return self.spec(self.history).shape[1] if self.history else 0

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
        named = _permuted(shape, TO_CHANNELS_FIRST) if self.settings.layout == "NCDHW" else shape
        return ArrayOutput(named, self.out_type, self.order_like(self.x), "residual")

    def order_like(self, given: Spec) -> Ints | None:
        """The memory order that has the channels first if ``given`` has, and otherwise last."""
        x, named_first = self.spec(given), self.settings.layout == "NCDHW"
        if x.shape[4] <= 1 or symbols.maximum(*x.shape[1:4]) <= 1:
            return None
        lies_first = any(abs(x.strides[4]) > abs(x.strides[axis]) and x.shape[axis] > 1 for axis in (3, 2, 1))
        return None if lies_first == named_first else TO_CHANNELS_FIRST if lies_first else TO_CHANNELS_LAST

    def spec(self, given: Spec) -> Spec:
        """``given``, indexed with its channels last. ``view`` does the same for an array."""
        if self.settings.layout == "NDHWC":
            return given
        return Spec(_permuted(given.shape, TO_CHANNELS_LAST), _permuted(given.strides, TO_CHANNELS_LAST), *given[2:])

    def view(self, given: View) -> View:
        return given.transpose(TO_CHANNELS_LAST) if self.settings.layout == "NCDHW" else given

    def piece(
        self, axes: Geometry, x: Spec, w: Spec, residual: Spec | None = None, history: Spec | None = None
    ) -> "ConvProblem":
        """A convolution with the same epilogue and no ``upsample``, of operands indexed with their channels last."""
        plain = self.settings._replace(layout="NDHWC", upsample=(1, 1, 1))
        return ConvProblem(self.device, x, w, residual, self.bias, axes, plain, history=history)

    def options(self) -> dict[str, Any]:
        return self.settings._asdict()

    def fixed(self) -> dict[str, Any]:
        addends = {"bias": self.bias and self.bias.dtype, "residual": self.residual and self.residual.dtype}
        return {"the device": self.device, "w's shape": self.w.shape, "the dtype": self.dtype, **addends}

    def bucket(self) -> object:
        return [each and each.bucket() for each in (*self[1:5], self.history)], self.w.shape, self.settings

    def operands(self, make: Callable[[Spec], View]) -> ConvOperands:
        optional = (make(each) if each else None for each in (self.bias, self.residual, self.history))
        return ConvOperands(make(self.x), make(self.w), *optional)

    def __str__(self) -> str:
        shapes = f"{list(self.x.shape)} * {list(self.w.shape)} -> {list(self.output.shape)}"
        return f"{self.dtype} {self.settings.layout} {shapes} on {self.device}"


def _permuted(values: Ints, order: Ints) -> Ints:
    return tuple([values[axis] for axis in order])


def describe(
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    residual: Operand | None = None,
    history: Operand | None = None,
    **options: Any,
) -> tuple[ConvProblem, ConvOperands]:
    operands = ConvOperands(
        importing.view(x, "conv3d: x"),
        importing.view(w, "conv3d: w"),
        None if bias is None else importing.view(bias, "conv3d: bias"),
        None if residual is None else importing.view(residual, "conv3d: residual"),
        None if history is None else importing.view(history, "conv3d: history"),
    )
    given = Settings(**options).frozen()
    specs: list[Any] = [array and Spec.of(array) for array in operands]
    return checked(checks.common_device("conv3d", operands.arrays()), given, *specs), operands


def checked(
    device: Device,
    given: Settings,
    x: Spec,
    w: Spec,
    bias: Spec | None = None,
    residual: Spec | None = None,
    history: Spec | None = None,
) -> ConvProblem:
    dtype = check_type("conv3d: x", x.dtype, FLOATS)
    for name, other in (("w", w), ("residual", residual), ("history", history)):
        if other and other.dtype is not dtype:
            raise TypeError(f"conv3d: x is {dtype} but {name} is {other.dtype}; convert one with astype")
    chosen = given._replace(
        padding_mode=geometry.checked_modes(given.padding_mode),
        layout=settings.one_of(given.layout, ("ndhwc", "ncdhw"), "conv3d: layout").upper(),
        activation=activations.checked("conv3d", given.activation),
        precision="tf32" if checks.permits_tf32("conv3d", given.precision) and dtype is dtypes.FLOAT32 else "highest",
        upsample=geometry.triple("upsample", given.upsample),
    )
    if len(x.shape) != 5 or len(w.shape) != 5:
        raise ValueError(f"conv3d: x has shape {x.shape} and w {w.shape}, but each needs five axes")
    problem, groups = ConvProblem(device, x, w, residual, bias, (), chosen), chosen.groups
    (_, *sizes, channels), (filters, *taps, group_channels) = problem.spec(x).shape, problem.spec(w).shape
    if not 1 <= groups <= MAX_EXTENT or filters % groups:
        raise ValueError(f"conv3d: groups is {groups}, and must be a positive divisor of w's {filters} filters")
    if channels != groups * group_channels:
        takes = f"w takes {group_channels} in each of {groups} group(s), which is {groups * group_channels}"
        raise ValueError(f"conv3d: x has {channels} channels in layout {chosen.layout}, but {takes}")
    if limits.exceeds(*x.shape, filters, math.prod(taps) * (group_channels + 8)):
        raise ValueError(
            f"conv3d: x is {x.shape} and w {w.shape}, but no axis, and no filter's size, may pass {MAX_EXTENT:,}"
        )
    sizes = [size * factor for size, factor in zip(sizes, chosen.upsample, strict=True)]
    if history and (frames := _count_frames(history, (x.shape[0], *sizes, channels), chosen.layout)):
        problem, sizes[0] = problem._replace(history=history), frames + sizes[0]
    spacing = chosen.stride, chosen.padding, chosen.dilation
    problem = problem._replace(geometry=geometry.resolve(tuple(sizes), tuple(taps), *spacing, chosen.padding_mode))
    limits.check_elements("conv3d", limits.MAX_CONV_ELEMENTS, x=x.shape, w=w.shape, result=problem.output.shape)
    for name, addend, shape in (("bias", bias, (filters,)), ("residual", residual, problem.output.shape)):
        if addend and addend.shape != shape:
            raise ValueError(f"conv3d: {name} has shape {addend.shape}, and must be {shape}")
    if bias:
        check_type("conv3d: bias", bias.dtype, FLOATS)
    return problem


def _count_frames(history: Spec, follower: Ints, layout: str) -> int:
    """Check its other axes against ``follower``, the shape of what comes after it, with its channels last."""
    shape, depth = (_permuted(follower, TO_CHANNELS_FIRST), 2) if layout == "NCDHW" else (follower, 1)
    if len(history.shape) != 5 or any(history.shape[axis] != shape[axis] for axis in range(5) if axis != depth):
        wanted = ", ".join("frames" if axis == depth else str(extent) for axis, extent in enumerate(shape))
        raise ValueError(f"conv3d: history has shape {history.shape}, and must be ({wanted})")
    return history.shape[depth]
