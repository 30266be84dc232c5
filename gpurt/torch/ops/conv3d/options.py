"""A convolution's options: as a caller gives them, as the custom ops take them, and as gpurt's ops do."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from gpurt.operands import activations
from gpurt.operands.activations import Activation
from gpurt.ops.conv3d.geometry import Padding, PaddingMode

Triple: TypeAlias = int | Sequence[int]

_MODES = ("zeros", "replicate", "reflect", "circular")


class Convolution(NamedTuple):
    """The options of ``gpurt.torch.conv3d``. They are looked up by value, so none may be a tensor."""

    stride: Triple = 1
    padding: Padding = 0
    dilation: Triple = 1
    groups: int = 1
    padding_mode: PaddingMode = "zeros"
    upsample: Triple = 1
    activation: Activation = None


class Resolved(NamedTuple):
    """The same once they are checked, with an entry for each axis."""

    stride: list[int]
    before: list[int]
    after: list[int]
    dilation: list[int]
    groups: int
    modes: list[str]
    upsample: list[int]
    activation: Activation

    def geometry(self) -> tuple[Any, ...]:
        """A schema has one string for the padding's mode, so different ones are joined by commas."""
        modes = self.modes
        mode = modes[0] if modes[0] == modes[1] == modes[2] else ",".join(modes)
        return self.stride, self.before, self.after, self.dilation, self.groups, mode

    def padding(self, mode: str) -> list[tuple[int, int]]:
        """What is added before and after each axis in this mode."""
        return [(self.before[axis], self.after[axis]) if self.modes[axis] == mode else (0, 0) for axis in range(3)]

    def without(self, mode: str) -> Self:
        """What is left to do once the axes in this mode are padded."""
        kept = [each != mode for each in self.modes]
        before, after = ([side[axis] if kept[axis] else 0 for axis in range(3)] for side in (self.before, self.after))
        modes = [self.modes[axis] if kept[axis] else "zeros" for axis in range(3)]
        return self._replace(before=before, after=after, modes=modes)


def resolve(options: Convolution, w_shape: Sequence[int]) -> Resolved:
    stride, padding, dilation, groups, mode, upsample, activation = options
    steps, gaps = triple("conv3d: stride", stride, 1), triple("conv3d: dilation", dilation, 1)
    if not isinstance(padding, str):
        before, after = _sides(padding)
    elif padding == "valid" or (padding == "same" and steps == [1, 1, 1]):
        totals = [gaps[axis] * (int(w_shape[2 + axis]) - 1) * (padding == "same") for axis in range(3)]
        before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
    else:
        raise ValueError(f'conv3d: padding is {padding!r}; use integers, "valid", or with a stride of 1 "same"')
    factors, activation = triple("conv3d: upsample", upsample, 1), activations.checked("conv3d", activation)
    return Resolved(steps, before, after, gaps, groups, _modes(mode), factors, activation)


def frozen(value: Any) -> Any:
    """A string, an integer or nested sequences of integers, as plain values that can be a key."""
    if type(value) is int or isinstance(value, str):
        return value
    if isinstance(value, (list, tuple)):
        return tuple([each if type(each) is int else frozen(each) for each in value])
    return operator.index(value)


def triple(what: str, value: Any, least: int) -> list[int]:
    if type(value) is int and value >= least:
        return [value, value, value]
    # The backward pass keeps them, and a tensor could change.
    values = list(map(operator.index, value if isinstance(value, (list, tuple)) else [value]))
    if len(values) not in (1, 3) or min(values) < least:
        raise ValueError(f"{what} is {value}; use one or three integers of at least {least}")
    return values * (3 // len(values))


def _sides(padding: Any) -> tuple[list[int], list[int]]:
    if type(padding) is int and padding >= 0:
        return [padding] * 3, [padding] * 3
    given = padding if isinstance(padding, (list, tuple)) else [padding]
    pairs = [list(map(operator.index, each if isinstance(each, (list, tuple)) else [each, each])) for each in given]
    if len(pairs) not in (1, 3) or any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise ValueError(f"conv3d: padding is {padding}; use one or three integers of at least 0, or pairs of them")
    pairs *= 3 // len(pairs)
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _modes(mode: Any) -> list[str]:
    names = [
        each.lower() if isinstance(each, str) else "" for each in (mode if isinstance(mode, (list, tuple)) else [mode])
    ]
    if len(names) not in (1, 3) or any(name not in _MODES for name in names):
        raise ValueError(f"conv3d: padding_mode is {mode!r}; use one or three of {', '.join(_MODES)}")
    return names * (3 // len(names))


def keywords(stride: Any, before: Any, after: Any, dilation: Any, groups: int, mode: str) -> dict[str, Any]:
    """A geometry, as gpurt's ops take it."""
    return {
        "stride": shortest(stride),
        "padding": shortest(before) if before == after else tuple(zip(before, after, strict=True)),
        "dilation": shortest(dilation),
        "groups": groups,
        "padding_mode": tuple(mode.split(",")) if "," in mode else mode,
        "layout": "NCDHW",
    }


def shortest(values: Sequence[int]) -> Triple:
    """gpurt's ops read one integer faster than three."""
    return values[0] if values[0] == values[1] == values[2] else tuple(values)
