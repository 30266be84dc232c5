"""The one path that every call takes: read the arguments, find the script, bind it to the sizes, and run it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np

from gpurt import settings
from gpurt.bounded import Bounded
from gpurt.dispatch import ahead, tracing
from gpurt.dispatch.ahead import BATCH
from gpurt.dispatch.dry_runs import DryRun
from gpurt.dispatch.reading import read
from gpurt.dispatch.scripts import Bound, Call, NewTensors, Script, Work, as_tensor
from gpurt.operands import outputs
from gpurt.runtime import Array, Queue, StreamLike, View, importing
from gpurt.runtime.arrays import tensors
from gpurt.runtime.core import current
from gpurt.runtime.core.allocation import REDZONES

Arguments: TypeAlias = tuple[Any, ...]
_Key: TypeAlias = tuple[Arguments, Arguments]  # a pattern, and sizes
_Reading: TypeAlias = tuple[_Key, list[Any], list[int]]  # with the call's arrays and their addresses

_KEPT_SIZES, _KEPT_PATTERNS, _SCRIPTS_FOR_A_PATTERN = 2048, 1024, 256
_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}

_paths: weakref.WeakValueDictionary[int, CallPath] = weakref.WeakValueDictionary()


class CallPath:
    """The calls of one function. ``prepare(varying, fixed)`` checks its arguments, whether real or stand-ins.

    ``preference`` gives whatever else decides the work.
    """

    def __init__(
        self, prepare: Callable[[Arguments, Arguments], Call], preference: Callable[[], Hashable] = lambda: None
    ) -> None:
        self._prepare, self._preference = prepare, preference
        self.scripts: Bounded[Arguments, tuple[Script, ...]] = Bounded(_KEPT_PATTERNS)  # the latest used first
        self._bound: Bounded[_Key, tuple[Script, Bound]] = Bounded(_KEPT_SIZES)
        self._seen: set[int] = set()  # the hashes of the keys that were bound lately
        _paths[id(self)] = self

    def call(self, varying: Arguments, fixed: Arguments, stream: StreamLike) -> Any:
        """One script serves many shapes and numbers in ``varying``. Each value in ``fixed`` gets its own."""
        pattern: list[Any] = [self._preference(), settings.VARIABLES.get(b"GPURT_AUTOTUNE"), not REDZONES.get()]
        sizes: list[Any] = []
        arrays: list[Any] = []
        addresses: list[int] = []
        try:
            read(varying, pattern, sizes, arrays, addresses)
            read(fixed, pattern, pattern, arrays, addresses)
        except (TypeError, ValueError, RuntimeError):  # If the argument is wrong, the op's own checks say why.
            pattern.clear()
        if not pattern or BATCH.get():
            return self._plan(varying, fixed, stream)
        pattern += map(addresses.index, addresses)  # which arrays start at the same place
        key = tuple(pattern), tuple(sizes)
        if not (found := self._bound.get(key) or self._bind(key)) or not found[0].admits(found[1], arrays, addresses):
            return self._plan(varying, fixed, stream, (key, arrays, addresses))
        return found[0].run(found[1], arrays, addresses, stream)

    def _bind(self, key: _Key) -> tuple[Script, Bound] | None:
        pattern, sizes = key
        scripts = self.scripts.get(pattern, ())
        for script in scripts:
            try:
                bound = script.bind(sizes)
            except (ValueError, ArithmeticError):  # The slow path raises it again, after the checks that come first.
                return None
            if bound:
                if script is not scripts[0]:
                    self.scripts[pattern] = script, *[each for each in scripts if each is not script]
                # Most new sizes never come again, and keeping one costs as much as binding it.
                if (digest := hash(key)) in self._seen:
                    self._bound[key] = script, bound
                elif len(self._seen) >= _KEPT_SIZES:
                    self._seen.clear()
                self._seen.add(digest)
                return script, bound
        return None

    def _plan(
        self, varying: Arguments, fixed: Arguments, stream_like: StreamLike, reading: _Reading | None = None
    ) -> Any:
        """The slow path: check the arguments, and trace the call. One that cannot be traced just runs."""
        call = self._prepare(varying, fixed)
        out = None if isinstance(call.out, NewTensors) else call.out
        given = outputs.checked(call.op, call.output, out, call.device)
        outputs.check_overlaps(call.op, call.output, given, call.inputs)
        used = (call.inputs | given).values()
        stream = current.resolve(stream_like, call.device, [each.memory for each in used])
        if ahead.is_compiling_ahead():
            return _only_compile(call, list(given.values()), stream)
        work = call.choose(stream)
        # An array that is not an operand is an option, such as a padding, whose values the key does not hold.
        has_array_option = reading and len(reading[1]) > len(used) + call.unread
        if not reading or has_array_option or not work.is_traceable or any(map(_was_read_as_list, used)):
            return _run_untraced(call, work, list(given.values()), stream)

        ahead.build_together(call.device, ahead.missing_variants(call, work, list(given.values())))
        (pattern, sizes), arrays, addresses = reading
        script = tracing.trace(self._prepare, varying, fixed, arrays, addresses, stream)
        bound = script.bind(sizes)
        assert bound, "a call passes its own guards"
        # A capture puts off tuning, so a later call must come this way again.
        if not (tunes_unasked() and (stream.is_capturing() or call.device.internal.is_capturing())):
            self.scripts[pattern] = (script, *self.scripts.get(pattern, ()))[:_SCRIPTS_FOR_A_PATTERN]
            self._bound[pattern, sizes] = script, bound
        return script.run(bound, arrays, addresses, stream)

    def forget(self) -> None:
        self.scripts.clear()
        self._bound.clear()


def _only_compile(call: Call, given: list[View], stream: Queue) -> Any:
    work = call.choose(DryRun(call.device))
    ahead.start_building(call.device, ahead.missing_variants(call, work, given))
    return _result(call, given, stream)[1]


def _run_untraced(call: Call, work: Work, given: list[View], stream: Queue) -> Any:
    parts, result = _result(call, given, stream)
    if not outputs.is_empty(call.output):
        work.run(call.output.join(parts), stream)
    for each in given:
        each.memory.note_write()
    return result


def _result(call: Call, given: list[View], stream: Queue) -> tuple[list[View], Any]:
    """Allocate what ``out`` does not supply. Returns the parts to fill, and the result as the caller gets it."""
    output = call.output
    if isinstance(call.out, NewTensors):
        new = tensors.maker(call.device)
        own = [new(shape, steps, dtype=dtype) for _, shape, steps, dtype in map(as_tensor, call.out.specs(output))]
        parts = [importing.view(tensor, "a result") for tensor in own]
    else:
        parts = outputs.allocated(output, stream, given)
        supplied = output.split(call.op, call.out).values() if given else ()
        own = [each if type(each) is Array else Array(part) for part, each in itertools.zip_longest(parts, supplied)]
    return parts, output.publisher()(own)


def _was_read_as_list(array: View) -> bool:
    """On the cpu device a NumPy vector of integers can be an operand, which the key does not describe."""
    return type(owner := array.memory.owner) is np.ndarray and owner.ndim == 1 and owner.dtype.kind in "iu"


def tunes_unasked() -> bool:
    value = settings.read("GPURT_AUTOTUNE")
    return bool(value and _SWITCH[settings.one_of(value, _SWITCH, "GPURT_AUTOTUNE")])


def forget_scripts() -> None:
    """Drop every script, since scripts hold the launches of earlier choices."""
    for reference in _paths.valuerefs():
        if path := reference():
            path.forget()
