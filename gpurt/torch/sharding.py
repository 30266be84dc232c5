"""Sharding rules for DTensors. Importing it needs a PyTorch that has torch.distributed.

A product's rule names its operands' axes, as einsum does. Each name is then one way to shard the call along an axis of
the device mesh, and DTensor picks the way that moves the least data.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from gpurt import private
from gpurt.torch import factors
from gpurt.torch.factors import Factor

Strategy = tuple[list[Placement], list[Placement]]  # for the results, and for the tensors among the arguments


class _Operand(NamedTuple):
    """``data`` and ``scale`` are DTensor's descriptions of tensors. ``names`` has None for an axis that broadcasts."""

    names: Sequence[Hashable]
    data: Any
    scale: Any = None
    block: Sequence[int] | None = None

    @property
    def shape(self) -> list[int]:
        return Factor(self.data.tensor_meta, None, self.block).shape

    def placements(self, name: Hashable) -> list[Placement] | None:
        """The placements of the data and any scale when the named axis is sharded, or None if it cannot be."""
        if name not in self.names:
            return [Replicate()] * (1 if self.scale is None else 2)
        axis = self.names.index(name)
        if self.scale is None:
            return [Shard(axis)]
        if self.data.tensor_meta.dtype is torch.int8:  # Prepacking reorders the bytes of MXFP4.
            return None
        scale_axis = axis - self.data.ndim + self.scale.ndim  # Without a block, the scale broadcasts.
        blocks = self.scale.shape[scale_axis] if scale_axis >= 0 else 1
        if blocks == 1 and self.data.tensor_meta.dtype not in factors.MXFP4_NAMES:
            return [Shard(axis), Replicate()]
        extent = self.block[axis] if self.block and len(self.block) == self.data.ndim else 1
        shards_end_with_blocks = extent == 1 or blocks % self.data.mesh.size() == 0
        if blocks * extent == self.shape[axis] and shards_end_with_blocks:
            return [Shard(axis), Shard(scale_axis)]
        return None


def _strategies(operands: Sequence[_Operand], result: Sequence[Hashable], names: Sequence[Hashable]) -> list[Strategy]:
    """Replicating everything, and then sharding each of ``names``. One that the result lacks leaves partial sums."""
    operands = [each for each in operands if each.data is not None]
    tensors = sum(1 if each.scale is None else 2 for each in operands)
    found: list[Strategy] = [([Replicate()], [Replicate()] * tensors)]
    if any(len(each.names) != each.data.ndim for each in operands):
        return found  # The op reports the bad shape.
    for name in names:
        extents = [each.shape[each.names.index(name)] for each in operands if name in each.names]
        placements = [each.placements(name) for each in operands]
        if extents and all(extent == extents[0] for extent in extents) and all(placements):
            output = Shard(result.index(name)) if name in result else Partial()
            found.append(([output], [placement for each in placements for placement in each or ()]))
    return found


def _broadcast(shape: Sequence[int], names: Sequence[Hashable]) -> list[Hashable]:
    """The names of the axes of a shape that broadcasts to ``names``."""
    return [None if extent == 1 else name for extent, name in zip(shape[::-1], names[::-1], strict=False)][::-1]


def _matmul(*inputs: Any) -> list[Strategy]:
    a, b, (bias, c, out_scale, activation, _, _, out_dtype) = inputs[0], inputs[3], inputs[6:13]
    batch = range(max(a.ndim, b.ndim) - 2)
    rows, columns = ["m"] * (a.ndim > 1), ["n"] * (b.ndim > 1)
    result = [*batch, *rows, *columns]
    operands = [
        _Operand([*_broadcast(a.shape[:-2], batch), *rows, "k"], *inputs[:3]),
        _Operand([*_broadcast(b.shape[:-2], batch), "k", *columns], *inputs[3:6]),
        *(_Operand(_broadcast(each.shape, result), each) for each in (bias, c, out_scale) if each is not None),
    ]
    names = result
    if out_dtype.itemsize == 1:  # An fp8 result has one scale, which depends on all of it.
        names = []
    elif bias is None and c is None and not activation:  # An epilogue needs whole sums.
        names = [*result, "k"]
    return [([*output, Replicate()], given) for output, given in _strategies(operands, result, names)]


def _ragged_dot(*inputs: Any) -> list[Strategy]:
    """Neither the groups nor the axis that they split is sharded.

    A rank's op counts its groups from its own first row. So it would be right only if the sizes, which are data,
    happened to end a group exactly where each shard ends.
    """
    sizes, bias = _Operand("g", inputs[6]), _Operand("gn", inputs[8])
    lhs = _Operand("mk", *inputs[:3])
    if inputs[3].ndim == 2:  # In the weight gradient, the sizes split k.
        return _strategies([lhs, _Operand("kn", *inputs[3:6]), sizes, bias], "gmn", "mn")
    return _strategies([lhs, _Operand("gkn", *inputs[3:6]), sizes, bias], "mn", "nk" if bias.data is None else "n")


def _replicated(_: Any, op: Any, types: Any, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    """Run an op on whole tensors. Unlike a sharding rule, this can return a list of any length."""
    mesh = next(each.device_mesh for each in inputs if isinstance(each, DTensor))
    # Autograd has already seen this call. Without the detach, PyTorch 2.11 fails on an operand that needs a gradient.
    detached = [each.detach() if isinstance(each, DTensor) else each for each in inputs]
    found = op(*(each.full_tensor() if isinstance(each, DTensor) else each for each in detached), **options)
    if isinstance(found, torch.Tensor):
        return DTensor.from_local(found, mesh)
    return type(found)(DTensor.from_local(each, mesh) for each in found)


def _register(op: Any, rule: Callable[..., list[Strategy]] | None) -> None:
    # DTensor caches a rule's answer by the tensors, and by the arguments from the first int on. The products have no
    # int, so a call with an activation would reuse the partial sums of one without. So every argument is made to count.
    cache_keys = private.sharding_cache_keys(DTensor)
    if rule is None or cache_keys is None:
        torch.library.register_torch_dispatch(op, DTensor, _replicated)
    else:
        register_sharding(op)(rule)
        cache_keys[op].static_argnum = 0


_RULES = {"matmul": _matmul, "ragged_dot": _ragged_dot}
for _name in torch.ops.gpurt:
    _register(getattr(torch.ops.gpurt, _name).default, _RULES.get(_name))
