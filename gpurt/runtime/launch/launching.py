"""Launches gpurt's own kernels. Their arguments are the typed structs of jit/arguments.py."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from gpurt import symbols
from gpurt.backends.cuda import tensor_map
from gpurt.backends.protocol import Function, Grouping, TensorMap
from gpurt.jit import arguments
from gpurt.jit.build import Build, Variant
from gpurt.jit.signature import Parameters, Passing
from gpurt.runtime.core.devices import Device
from gpurt.runtime.core.memory import Memory
from gpurt.runtime.core.queue import Queue
from gpurt.runtime.launch.code import Code


class Pointer(Protocol):
    """What fills a pointer field, unless it is None. A const pointer is a read of its memory, and any other a write."""

    address: int
    memory: Memory


class Tma(NamedTuple):
    """A ``TensorMap`` argument, which is encoded as the kernel is launched. Without a layout it is all zeros."""

    layout: TensorMap | None
    array: Pointer
    is_written: bool = False

    def encode(self, stream: Queue) -> Any:
        if not self.layout:
            return bytes(tensor_map.NBYTES)
        return stream.evaluate(tensor_map.encode, stream.device.internal.driver, self.layout, self.array.address)


class _Loaded(NamedTuple):
    code: Code
    function: Function
    fields: Parameters
    launch: Callable[..., object]


_loaded: dict[tuple[Device, Variant], _Loaded] = {}  # They stay, since another library's graph may hold any of them.
_built_ahead: dict[tuple[Device, Variant], Build] = {}  # until they are loaded


def is_built(device: Device, variant: Variant) -> bool:
    return (device, variant) in _loaded or (device, variant) in _built_ahead


def keep_build(device: Device, variant: Variant, built: Build) -> None:
    """Its first launch then needs neither the compiler nor the disk cache."""
    _built_ahead[device, variant] = built


def _load(device: Device, variant: Variant) -> _Loaded:
    if not (loaded := _loaded.get((device, variant))):
        built = _built_ahead.pop((device, variant), None) or variant.build(device.info.arch)
        info, code = built.kernels[variant.kernel], Code(device, built.binary)
        packing, fields = arguments.read(built.binary, variant.kernel, variant.arguments, info.parameters)
        function = code.function(info.symbol, packing)
        enqueue = function.grouped(Grouping(starts_early=True)) if variant.starts_early else function.launch
        loaded = _loaded.setdefault((device, variant), _Loaded(code, function, fields, enqueue))
    return loaded


def _launcher(device: Device, variant: Variant) -> Callable[..., object]:
    return _load(device, variant).launch


def launch(stream: Queue, variant: Variant, blocks: int, threads: int, given: Any, shared: int = 0) -> None:
    """``given`` is an instance of the variant's ``arguments``, and ``shared`` the bytes of dynamic shared memory.

    The variant may be a Symbol that stands for any specialisation of one kernel, so that one script serves them all.
    """
    chosen, variant = variant, symbols.example(variant) if type(variant) is not Variant else variant
    if type(given) is not variant.arguments:
        raise TypeError(f"{variant.kernel} takes {variant.arguments.__name__}, not {type(given).__name__}")
    if stream.is_dry:
        stream.note_variant(variant)
        return
    loaded = _load(stream.device, variant)
    enqueue = loaded.launch if chosen is variant else symbols.apply(_launcher, stream.device, chosen)
    values: list[Any] = [blocks, 1, 1, threads, 1, 1, shared, stream.handle]
    reads: list[Memory] = []
    writes: list[Memory] = []
    for value, field in zip(_flattened(given), loaded.fields, strict=True):
        if field.passing:  # It is a pointer.
            if value is not None:
                (writes if field.passing == Passing.POINTER else reads).append(value.memory)
            value = 0 if value is None else value.address
        elif type(value) is Tma:
            (writes if value.is_written else reads).append(value.array.memory)
            value = value.encode(stream)
        elif field.kind == "V" and len(symbols.example(value)) != field.size:
            raise ValueError(f"{variant.kernel} takes a {field}, not {len(symbols.example(value))} bytes")
        values.append(value)
    stream.submit(enqueue, values, reads, writes)


def resident_blocks(stream: Queue, variant: Variant, threads: int, shared: int) -> int:
    """How many blocks the whole device runs at once."""
    each = 1 if stream.is_dry else _load(stream.device, variant).function.resident_blocks(threads, shared)
    return each * stream.device.info.multiprocessors


def _flattened(struct: Any) -> list[Any]:
    values = []
    for value in struct:
        values += _flattened(value) if isinstance(value, tuple) and type(value) is not Tma else [value]
    return values
