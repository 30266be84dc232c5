"""Builds a cuDNN operation graph, and the plan that runs it."""

from __future__ import annotations

import ctypes
import itertools
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpurt import dtypes, layout
from gpurt.dtypes import BOOL, FLOAT32, INT32, DType
from gpurt.errors import UnsupportedError
from gpurt.forks import freed_in_children
from gpurt.layout import Ints
from gpurt.libraries.cudnn import Cudnn, Descriptor
from gpurt.libraries.cudnn_constants import ATTRIBUTES, DESCRIPTORS, TYPES, VALUES

ALIGNMENT = 16

_DATA_TYPES = {
    FLOAT32: "FLOAT",
    dtypes.FLOAT16: "HALF",
    dtypes.BFLOAT16: "BFLOAT16",
    INT32: "INT32",
    dtypes.INT64: "INT64",
    BOOL: "BOOLEAN",
}
_ONE = (1, 1, 1, 1)
_ENGINES = 8  # the most to try
_MOST_NOTES = 32
_NOTES = {code: name.removeprefix("NUMERICAL_NOTE_") for name, code in VALUES.items() if "NUMERICAL_NOTE" in name}
# By the tensor that it computes, each kind of convolution and its names for x, w and y.
_CONVOLUTIONS = {
    "y": ("FORWARD", "x", "w", "y"),
    "x": ("BACKWARD_DATA", "dx", "w", "dy"),
    "w": ("BACKWARD_FILTER", "x", "dw", "dy"),
}


class Form(NamedTuple):
    shape: Ints
    strides: Ints  # in elements
    dtype: DType

    @classmethod
    def dense(cls, shape: Ints, dtype: DType = FLOAT32) -> Form:
        return cls(shape, layout.dense_strides(shape, 1), dtype)

    def transposed(self) -> Form:
        shape, strides = ((*each[:2], each[3], each[2]) for each in self[:2])
        return Form(shape, strides, self.dtype)


class Tensor(NamedTuple):
    form: Form
    descriptor: Descriptor
    offsets: Tensor | None = None  # If it is ragged, these say where each batch element starts, in elements.

    @property
    def address(self) -> int:
        return self.descriptor.address


class Engine(NamedTuple):
    number: int  # among the engines for one pattern of operations
    notes: frozenset[str]  # as in CUDNN_NUMERICAL_NOTE_<note>


def _data_type(dtype: DType) -> str:
    return f"DATA_{_DATA_TYPES[dtype]}"


class Graph:
    """An operation's result is virtual, unless it is given a tensor to write ``into``."""

    def __init__(self, library: Cudnn) -> None:
        self._library, self._count = library, 0
        self._operations: list[Descriptor] = []
        self._inputs: dict[str, int] = {}  # by name, the ids of the tensors that each run gives an address
        self._constants: dict[int, Any] = {}  # by id, as ctypes numbers

    def memory(self, name: str, form: Form, on_host: bool = False, offsets: Tensor | None = None) -> Tensor:
        """A tensor whose address each run gives. cuDNN reads a scalar ``on_host`` as the run is enqueued."""
        tensor = self._tensor(form, by_value=on_host, offsets=offsets)
        self._inputs[name] = self._count
        return tensor

    def scalar(self, value: Any, dtype: DType = FLOAT32) -> Tensor:
        """A float32 or int32 constant."""
        tensor = self._tensor(Form.dense(_ONE, dtype), by_value=True)
        self._constants[self._count] = (ctypes.c_float if dtype is FLOAT32 else ctypes.c_int32)(value)
        return tensor

    def virtual(self, form: Form) -> Tensor:
        return self._tensor(form, virtual=True)

    def apply(self, mode: str, *inputs: Tensor, dtype: DType = FLOAT32, into: Tensor | None = None) -> Tensor:
        """A pointwise operation, computed in ``dtype``. The other inputs broadcast to the first."""
        return self._pointwise(mode, inputs, dtype, into or self.virtual(Form.dense(inputs[0].form.shape, dtype)))

    def index(self, like: Tensor, axis: int, dtype: DType = INT32, computed_in: DType = FLOAT32) -> Tensor:
        result = self.virtual(Form.dense(like.form.shape, dtype))
        return self._pointwise("GEN_INDEX", (like,), computed_in, result, axis)

    def matmul(self, a: Tensor, b: Tensor, into: Tensor | None = None, **sizes: Tensor | None) -> Tensor:
        """``sizes`` may give each batch element its own m, n or k."""
        result = into or self.virtual(Form.dense((*a.form.shape[:3], b.form.shape[3])))
        overrides = {f"gemm_{name}_override_desc": size for name, size in sizes.items()}
        product = Descriptor(self._library, "MATMUL", comp_type=_data_type(FLOAT32))
        self._add("OPERATION_MATMUL", adesc=a, bdesc=b, cdesc=result, desc=product, **overrides)
        return result

    def reduce(self, operator: str, x: Tensor, into: Tensor | None = None) -> Tensor:
        """Reduce along the last axis, or down to the shape of ``into``."""
        result = into or self.virtual(Form.dense((*x.form.shape[:3], 1)))
        reduction = Descriptor(
            self._library, "REDUCTION", operator=f"REDUCE_TENSOR_{operator}", comp_type=_data_type(FLOAT32)
        )
        self._add("OPERATION_REDUCTION", xdesc=x, ydesc=result, desc=reduction)
        return result

    def transpose(self, x: Tensor, dtype: DType) -> Tensor:
        result = self._tensor(x.form.transposed()._replace(dtype=dtype), virtual=True, offsets=x.offsets)
        self._add("OPERATION_RESHAPE", xdesc=x, ydesc=result)
        return result

    def bernoulli(self, shape: Ints, probability: float, seed: Tensor, offset: Tensor) -> Tensor:
        result = self.virtual(Form.dense(shape))
        rng = Descriptor(
            self._library, "RNG", distribution="RNG_DISTRIBUTION_BERNOULLI", bernoulli_dist_probability=probability
        )
        self._add("OPERATION_RNG", ydesc=result, desc=rng, seed=seed, offset_desc=offset)
        return result

    def convolve(self, result: str, x: Tensor, w: Tensor, y: Tensor, **spacing: Ints) -> None:
        """Compute "y", or the gradient of "x" or "w". The channels are axis 1, and their counts imply the groups.

        ``spacing`` has the pre_paddings, post_paddings, filter_strides and dilations.
        """
        convolution = Descriptor(
            self._library,
            "CONVOLUTION",
            comp_type=_data_type(FLOAT32),
            conv_mode="CROSS_CORRELATION",
            spatial_dims=len(x.form.shape) - 2,
            **spacing,
        )
        kind, *names = _CONVOLUTIONS[result]
        tensors = dict(zip(names, (x, w, y), strict=True))
        self._add(f"OPERATION_CONVOLUTION_{kind}", conv_desc=convolution, alpha=1.0, beta=0.0, **tensors)

    def grouped_matmul(self, tokens: Tensor, weights: Tensor, starts: Tensor, into: Tensor) -> None:
        """[1, m, k] times [g, k, n]. ``starts`` [g, 1, 1] has each group's first row, and the last group ends at m."""
        self._add(
            "OPERATION_MOE_GROUPED_MATMUL",
            mode="MOE_GROUPED_MATMUL_MODE_NONE",
            math_prec=_data_type(FLOAT32),
            token_desc=tokens,
            weight_desc=weights,
            first_token_offset_desc=starts,
            output_desc=into,
        )

    def plan(self) -> ExecutionPlan:
        """A plan on the first engine that cuDNN suggests and then accepts."""
        library, refusals = self._library, []
        with library.lock:  # Threads may not use one handle at once, and all of them plan on this one.
            graph = Descriptor(library, "OPERATIONGRAPH", ops=self._operations, handle=library.handle)
            advice = Descriptor(library, "ENGINEHEUR", operation_graph=graph, mode="HEUR_MODE_A")
            for engine in advice.read("results", [Descriptor(library, "ENGINECFG") for _ in range(_ENGINES)]):
                try:
                    plan = Descriptor(library, "EXECUTION_PLAN", handle=library.handle, engine_config=engine)
                    return ExecutionPlan(plan, advice, self._inputs, self._constants)
                except UnsupportedError as refusal:
                    refusals.append(str(refusal))
        raise UnsupportedError(refusals[0] if refusals else "it suggests no engine")

    def plan_among(self, suits: Callable[[Engine], bool], rank: int, most_workspace: int) -> ExecutionPlan:
        """Like ``plan``, among the engines that suit, less the first ``rank`` of them."""
        library, refusals = self._library, []
        with library.lock:
            graph = Descriptor(library, "OPERATIONGRAPH", ops=self._operations, handle=library.handle)
            suitable = self._suitable(graph, suits)
            for advice, engine in itertools.islice(suitable, rank, None):
                try:
                    plan = Descriptor(library, "EXECUTION_PLAN", handle=library.handle, engine_config=engine)
                except UnsupportedError as refusal:
                    refusals.append(str(refusal))
                    continue
                built = ExecutionPlan(plan, advice, self._inputs, self._constants)
                if built.workspace_bytes <= most_workspace:
                    return built
                refusals.append(f"it needs a workspace of {built.workspace_bytes:,} bytes")
        raise UnsupportedError(refusals[0] if refusals else "it suggests none that is deterministic and precise enough")

    def _suitable(self, graph: Descriptor, suits: Callable[[Engine], bool]) -> Iterator[tuple[Descriptor, Descriptor]]:
        """Those without tensor cores come last in each advice, since it may begin with one that is 100 times slower."""
        for _, suggestions in itertools.groupby(self._suggestions(graph), key=lambda each: each[0]):
            later = []
            for suggestion in suggestions:
                if not suits(engine := self._engine(suggestion[1])):
                    continue
                if "TENSOR_CORE" in engine.notes:
                    yield suggestion
                else:
                    later.append(suggestion)
            yield from later

    def _suggestions(self, graph: Descriptor) -> Iterator[tuple[Descriptor, Descriptor]]:
        """Each engine's configuration, after the advice that holds it. The slow, general engines come last."""
        for mode in ("HEUR_MODE_A", "HEUR_MODE_FALLBACK"):
            try:
                advice = Descriptor(self._library, "ENGINEHEUR", operation_graph=graph, mode=mode)
                places = [Descriptor(self._library, "ENGINECFG") for _ in range(advice.count("results"))]
                found = advice.read("results", places) if places else []
            except UnsupportedError:
                continue
            yield from ((advice, each) for each in found)

    def _engine(self, configuration: Descriptor) -> Engine:
        (engine,) = configuration.read("engine", [Descriptor(self._library, "ENGINE")])
        notes = engine.read("numerical_note", [0] * _MOST_NOTES)
        return Engine(engine.read("global_index", [0])[0], frozenset(_NOTES[each] for each in notes if each in _NOTES))

    def _tensor(
        self, form: Form, virtual: bool = False, by_value: bool = False, offsets: Tensor | None = None
    ) -> Tensor:
        self._count += 1
        descriptor = Descriptor(
            self._library,
            "TENSOR",
            data_type=_data_type(form.dtype),
            dimensions=form.shape,
            strides=form.strides,
            unique_id=self._count,
            byte_alignment=ALIGNMENT,
            is_virtual=virtual,
            is_by_value=by_value,
            ragged_offset_desc=offsets and offsets.descriptor,
        )
        return Tensor(form, descriptor, offsets)

    def _pointwise(
        self, mode: str, inputs: tuple[Tensor, ...], dtype: DType, result: Tensor, axis: int | None = None
    ) -> Tensor:
        function = Descriptor(
            self._library, "POINTWISE", mode=f"POINTWISE_{mode}", math_prec=_data_type(dtype), axis=axis
        )
        operands = dict(zip(("xdesc", "bdesc", "tdesc"), inputs, strict=False))
        self._add("OPERATION_POINTWISE", pw_descriptor=function, ydesc=result, **operands)
        return result

    def _add(self, kind: str, **attributes: Tensor | Descriptor | str | float | None) -> None:
        linked = {name: each.descriptor if isinstance(each, Tensor) else each for name, each in attributes.items()}
        self._operations.append(Descriptor(self._library, kind, **linked))


_PACK_ATTRIBUTES = [(code, TYPES[element]) for code, element in ATTRIBUTES["VARIANT_PACK"].values()]


class ExecutionPlan:
    def __init__(self, plan: Descriptor, origin: Descriptor, inputs: dict[str, int], constants: dict[int, Any]) -> None:
        self._plan, self._kept = plan, (origin, constants)
        self._pack = struct.Struct(f"{len(inputs) + len(constants)}Q").pack
        self.names, self._ids = tuple(inputs), self._pack(*inputs.values(), *constants)
        self._constants = tuple(map(ctypes.addressof, constants.values()))
        self._running = freed_in_children(threading.Lock())  # cuDNN keeps a run's arguments in the plan.
        (self.workspace_bytes,) = plan.read("workspace_size", [0])

    def run(self, library: Cudnn, addresses: Ints, workspace: int) -> None:
        """Enqueue it on the handle's stream, with an address for each of ``names``."""
        pointers = self._pack(*addresses, *self._constants), struct.pack("Q", workspace)
        library.driver.call_library(self._execute, library, (self._ids, *pointers))

    def _execute(self, library: Cudnn, values: tuple[bytes, ...]) -> int:
        """It builds the variant pack by itself, since a Descriptor would cost as much as the run."""
        call, pack = library.call_directly, ctypes.c_void_p()
        call("BackendCreateDescriptor", DESCRIPTORS["VARIANT_PACK"], ctypes.byref(pack))
        try:
            for (code, element), value in zip(_PACK_ATTRIBUTES, values, strict=True):
                call("BackendSetAttribute", pack, code, element, len(value) // 8, value)
            call("BackendFinalize", pack)
            with self._running, library.lock:
                call("BackendExecute", library.handle, self._plan.address, pack)
        finally:
            call("BackendDestroyDescriptor", pack)
        return 0
