"""The passes over a layer's rows, before, between and after its products; see kernels_src/moe/rows.cuh."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops import matrices
from gpurt.ops.factors import Factor, FactorSpec
from gpurt.ops.matrices import CHUNK_BYTES, pack
from gpurt.ops.moe import activations, routing
from gpurt.ops.moe.routing import Routing
from gpurt.runtime import elementwise, kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

_THREADS = 256


@functools.cache
def _variant(kernel: str, dtype: DType, **more: DType | str | int) -> Variant:
    defines = {name: each.in_kernels if isinstance(each, DType) else each for name, each in more.items()}
    return Variant.of(f"moe/{kernel}.cu", kernel, type=dtype.in_kernels, **defines)


def default_variants() -> list[Variant]:
    bf16 = dtypes.BFLOAT16
    return [
        _variant("gather", bf16),
        _variant("activate", bf16, activation="swiglu"),
        *(_variant("combine", bf16, weight=weight, result=bf16) for weight in (bf16, dtypes.FLOAT32)),
        _variant("differentiate", bf16, weight=bf16, bias=bf16, wide=bf16, activation="swiglu", batch=routing.BATCH),
    ]


def _launch(
    variant: Variant,
    threads: int,
    values: Sequence[Any],
    reads: Sequence[Array | None],
    writes: Sequence[Array],
    stream: Stream,
) -> None:
    if blocks := elementwise.grid(stream.device, ceil_div(threads, _THREADS)):
        read, written = ([array._buffer for array in arrays if array is not None] for arrays in (reads, writes))
        kernels.own(stream.device, variant)._submit(stream, blocks, _THREADS, 0, values, read, written)


def _chunks(matrix: Array) -> int:
    return len(matrix) * ceil_div(matrix.shape[1] * matrix.itemsize, CHUNK_BYTES)


def _gather(x: Array, sharing: int, route: Routing, stream: Stream) -> Array:
    out = matrices.padded(stream, (len(route.tokens), x.shape[1]), x._type)
    values = pack(out), pack(x), route.tokens._ptr, *out.shape, sharing
    _launch(_variant("gather", x._type), _chunks(out), values, [x, route.tokens], [out], stream)
    return out


def gather(x: Factor, route: Routing, stream: Stream) -> Factor:
    """A row for each slot, laid out as ``gathered`` says."""
    data = _gather(x.data, 1, route, stream)
    if x.scales is None:
        return Factor(data)
    return Factor(data, _gather(x.scales, x.extents[0], route, stream), (1, x.extents[1]))


def gathered(x: FactorSpec, pairs: int) -> FactorSpec:
    data, scales = (each and matrices.padded_spec((pairs, each.shape[1]), each.dtype) for each in x[:2])
    assert data
    return FactorSpec(data, scales, (1, x.extents[1]) if scales else ())


def activate(inputs: Array, activation: str, route: Routing, stream: Stream) -> Array:
    width = inputs.shape[1] // (2 if activation in activations.GATED else 1)
    hidden = matrices.padded(stream, (len(inputs), width), inputs._type)
    values = pack(hidden), pack(inputs), route.tokens._ptr, *hidden.shape
    variant = _variant("activate", inputs._type, activation=activation)
    _launch(variant, _chunks(hidden), values, [inputs, route.tokens], [hidden], stream)
    return hidden


def combine(out: Array, results: Array, weights: Array | None, route: Routing, stream: Stream) -> None:
    variant = _variant("combine", out._type, weight=(out if weights is None else weights)._type, result=results._type)
    values = pack(out), pack(results), pack(weights), route.slots._ptr, *route.ids.shape, out.shape[1]
    _launch(variant, _chunks(out), values, [results, weights, route.slots], [out], stream)


def differentiate(
    d_weights: Array,
    by_slot: tuple[Array, Array, Array, Array],
    weights: Array,
    d_out: Array,
    bias: Array | None,
    activation: str,
    route: Routing,
    stream: Stream,
) -> None:
    """``by_slot`` is the kernel's ``Rows``."""
    types = {"weight": weights._type, "bias": (d_out if bias is None else bias)._type, "wide": by_slot[1]._type}
    variant = _variant("differentiate", d_out._type, **types, activation=activation, batch=routing.BATCH)
    values = pack(d_weights), b"".join(map(pack, by_slot)), route.choices, route.slots._ptr
    rest = pack(weights), pack(d_out), pack(bias), by_slot[1].shape[1], d_out.shape[1]
    reads, threads = [weights, d_out, bias, route.slots, route.ids], weights.size * stream.device.info.warp_size
    _launch(variant, threads, (*values, *rest), reads, [d_weights, *by_slot], stream)
