"""Traces a call: runs its checks, planning and launches on symbolic sizes, and writes down what they did.

The source of a script for ``x * 2`` would read::

    def bind(sizes):
        (v0,), (v1,) = sizes                    # x's shape and strides
        if not (v0 > 0): return None            # a guard, for a branch that planning took
        v4 = v0 + 255
        v5 = v4 // 256
        def enqueue(stream, handle, a0, r0):    # the addresses of x and of the result
            c0(v5, 1, 1, 256, 1, 1, 0, handle, r0, a0, v0)
        return enqueue, ...
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gpurt import layout, settings, symbols
from gpurt.dispatch import reading
from gpurt.dispatch.dry_runs import Address, DryRun
from gpurt.dispatch.scripts import SCRATCH_ALIGNMENT, Call, NewTensors, Roles, Script, as_tensor
from gpurt.operands import Scaled, ScaledView, Spec, outputs
from gpurt.runtime import Array, Queue, View
from gpurt.runtime.arrays import tensors
from gpurt.runtime.core.memory import ALIGNMENT, Memory


class _Deferred(NamedTuple):
    """An argument that needs an address, and so is computed as the script runs."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class _Tracer(DryRun):
    is_dry = False

    def __init__(self, real: Queue) -> None:
        super().__init__(real.device)
        self._real, self.trace = real, symbols.Trace()
        self.steps: list[str] = []
        self.kept: dict[Memory, None] = {}  # real memory that the steps read, such as a library plan's keeper
        self.has_counters = False

    def submit(
        self,
        function: Callable[..., object],
        arguments: Sequence[Any],
        reads: Sequence[Memory],
        writes: Sequence[Memory],
    ) -> None:
        assert all(isinstance(each.address, Address) for each in writes), "a script must write only its call's memory"
        self.kept.update((each, None) for each in reads if not isinstance(each.address, Address))
        self.steps.append(self._render(_Deferred(function, tuple(arguments))))

    def evaluate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return _Deferred(function, arguments)

    def counters(self) -> Memory:
        self.has_counters = True
        return super().counters()

    def is_capturing(self) -> bool:
        return self._real.is_capturing()

    def _render(self, value: Any) -> str:
        """All that depends on the sizes alone is computed once for them, outside ``enqueue``."""
        trace = self.trace
        if value is self:
            return "stream"
        if type(value) is Address:
            return value.base if (offset := trace.render(value.offset)) == "0" else f"{value.base} + {offset}"
        if type(value) is _Deferred:
            return f"{trace.render(value.function)}({', '.join(map(self._render, value.arguments))})"
        if isinstance(value, tuple) and self._waits(value):
            return trace.render_tuple(value, self._render)
        assert not isinstance(value, list | dict | View), "a step's arguments must be plain values or tuples"
        is_built = isinstance(value, tuple) and symbols.is_symbolic(value)
        return trace.render(trace.assign(trace.render(value), symbols.example(value)) if is_built else value)

    def _waits(self, value: Any) -> bool:
        if value is self or type(value) in (Address, _Deferred):
            return True
        return isinstance(value, tuple) and any(map(self._waits, value))


class _StandIns:
    """Makes a call's arguments again from Symbols and Addresses, in the order in which ``reading.read`` goes."""

    def __init__(self, tracer: _Tracer, arrays: Sequence[Any], addresses: Sequence[int]) -> None:
        self._tracer, self._arrays, self._addresses = tracer, arrays, addresses
        self.views: list[View] = []  # one for each array
        self.targets: list[str] = []  # the variables that each of the sizes is unpacked into

    def of(self, value: Any, varies: bool) -> Any:
        kind = type(value)
        if kind in tensors.PLAIN_TYPES or kind in (Array, View):
            return self._view(varies)
        if kind is int or (kind is float and value):
            return self._size(value, varies)
        if isinstance(value, tuple | list):
            is_sizes = reading.is_integers(value)
            items = self._size(tuple(value), varies) if is_sizes else [self.of(each, varies) for each in value]
            return tuple.__new__(kind, items) if hasattr(kind, "_fields") else tuple(items)
        if kind is Scaled:
            return ScaledView(self._view(varies), self._view(varies), self.of(value.block, varies))
        if value is None or kind in (*reading.CONSTANT_TYPES, float, complex) or isinstance(value, reading.Constant):
            return value
        return self.of(reading.plainer(value), varies)

    def position(self, view: View) -> int:
        """Among the call's arrays, of the one that this is a view of."""
        return [each.memory for each in self.views].index(view.memory)

    def _size(self, value: Any, varies: bool) -> Any:
        if not varies:
            return value
        made = tuple(map(self._tracer.trace.parameter, value if isinstance(value, tuple) else [value]))
        names = "".join(f"{each.name}, " for each in made)
        self.targets.append(f"({names})" if isinstance(value, tuple) else names[:-2])
        return made if isinstance(value, tuple) else made[0]

    def _view(self, varies: bool) -> View:
        array, address = self._arrays[len(self.views)], self._addresses[len(self.views)]
        if type(array) is Array:
            real, unit = array.internal, 1
            device, dtype, writable, strides = real.device, real.dtype, real.writable, real.strides
        else:
            device, dtype, writable, strides = tensors.device_of(array), tensors.dtype_of(array), True, array.stride()
            unit = dtype.itemsize
        shape, strides = self._size(tuple(array.shape), varies), self._size(strides, varies)
        spec = Spec(shape, tuple([stride * unit for stride in strides]), dtype, address % ALIGNMENT)
        self.views.append(view := self._tracer.view(f"a{self._addresses.index(address)}", spec, writable))
        view.device = device
        return view


def trace(
    prepare: Callable[[Any, Any], Call],
    varying: Any,
    fixed: Any,
    arrays: Sequence[Any],
    addresses: Sequence[int],
    real: Queue,
) -> Script:
    """The call has passed its checks, and ``reading.read`` has found these arrays in it."""
    tracer = _Tracer(real)
    made = _StandIns(tracer, arrays, addresses)
    call = prepare(made.of(varying, varies=True), made.of(fixed, varies=False))
    makes_tensors = isinstance(call.out, NewTensors)
    given = outputs.checked(call.op, call.output, None if makes_tensors else call.out, call.device)
    missing = call.out.specs(call.output) if makes_tensors else [part.spec for part in call.output.parts[len(given) :]]
    results = [tracer.view(f"r{index}", spec) for index, spec in enumerate(missing)]
    work = call.choose(tracer)
    if not outputs.is_empty(call.output):
        work.run(call.output.join([*given.values(), *results]), tracer)

    pairs = [
        (made.position(pair.result), made.position(pair.other))
        for pair in outputs.pairs(call.output, given, call.inputs)
        if not pair.is_in_place
    ]
    reads, writes = (tuple(map(made.position, each.values())) for each in (call.inputs, given))
    publish = call.output.publisher()
    if symbols.is_symbolic(publish):  # A Scaled's block may span an axis.
        publish = tracer.trace.assign(tracer.trace.render(publish), symbols.example(publish))
    arrays_to_make = [(each.nbytes, each.shape, each.strides, each.dtype) for each in results]
    bind = _compile(tracer, made, tuple(map(as_tensor, missing) if makes_tensors else arrays_to_make), publish)
    settings.log().debug("traced %s, in %d steps", call.op, len(tracer.steps))
    roles = Roles(reads, writes, tuple(pairs))
    return Script(call.device, bind, arrays, roles, tuple(tracer.kept), tracer.has_counters, makes_tensors)


def _compile(tracer: _Tracer, made: _StandIns, results: Sequence[Any], publish: Any) -> Any:
    """``bind(sizes)``, which gives the fields of a ``Bound``, or None if the sizes fail a guard."""
    trace = tracer.trace
    layouts = tuple([(each.shape, each.strides, each.itemsize) for each in made.views])
    spans = tuple(itertools.starmap(layout.span, layouts))
    offsets = (0, *itertools.accumulate(layout.round_up(each, SCRATCH_ALIGNMENT) for each in tracer.slots))
    fields = ", ".join(map(trace.render, (spans, layouts, results, tuple(tracer.slots), offsets, publish)))
    parameters = ["stream", "handle", *_names("a", made.views), *_names("r", results)]
    parameters += ["counters"] * tracer.has_counters + [*_names("s", tracer.slots)]
    enqueue = [f"def enqueue({', '.join(parameters)}):"]
    enqueue += [f"    {step}" for step in tracer.steps or ["pass"]]
    ending = [*enqueue, f"return enqueue, {fields}"]
    body = [f"({''.join(f'{each}, ' for each in made.targets)}) = sizes", *trace.finish("\n".join(ending)), *ending]
    source = "\n    ".join(["def bind(sizes):", *body])
    exec(compile(source, "<gpurt script>", "exec"), trace.constants)
    trace.constants["bind"].source = source  # It is kept for whoever debugs a script.
    return trace.constants["bind"]


def _names(prefix: str, items: Sequence[Any]) -> Iterator[str]:
    return (f"{prefix}{index}" for index in range(len(items)))
