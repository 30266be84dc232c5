"""What conv3d and ragged_dot share on cuDNN: plans for dense operands of one shape, and the step that runs one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from gpurt import layout, settings, symbols
from gpurt.dispatch import calls
from gpurt.dtypes import DType
from gpurt.errors import DeviceError, UnsupportedError
from gpurt.layout import Ints, round_up
from gpurt.libraries.cudnn import Cudnn
from gpurt.libraries.cudnn_graph import ALIGNMENT, Engine, ExecutionPlan, Graph
from gpurt.libraries.handle import MissingLibraryError
from gpurt.runtime import Device, Queue, View
from gpurt.runtime.core import handles, memory
from gpurt.runtime.core.scratch import WORKSPACE_ALIGNMENT
from gpurt.runtime.core.stream_state import StreamState

MOST_ELEMENTS = 2**31 - 1  # in a tensor, since many engines index in 32 bits
CACHED_PLANS = 512

_MOST_WORKSPACE = 1 << 30
# The last two transform the operands, which loses precision and spreads a NaN to its neighbours.
_UNSOUND = {"NONDETERMINISTIC", "REDUCED_PRECISION_REDUCTION", "DOWN_CONVERT_INPUTS", "FFT", "WINOGRAD"}


class Recipe(Protocol):
    """All that shapes one plan. It holds no Symbols."""

    def __hash__(self) -> int: ...

    def add_to(self, graph: Graph) -> None: ...

    def suits(self, engine: Engine) -> bool:
        """It is asked only about engines that are deterministic and sum in float32."""


class Runner(NamedTuple):
    """An op on the engine of one rank in cuDNN's advice."""

    operation: str  # as a plan explains it
    compute: Callable[[int, Any, View, Queue], None]  # It takes the rank first.
    rank: int

    @property
    def name(self) -> str:
        return f"engine {self.rank + 1}"

    @property
    def description(self) -> str:
        return f"cuDNN's {self.operation}, on choice {self.rank + 1} of its heuristics"

    def __call__(self, operands: Any, out: View, stream: Queue) -> None:
        self.compute(self.rank, operands, out, stream)


def refusal(device: Device, oldest: Ints) -> str | None:
    """Why the device has no usable cuDNN of that release or a later one."""
    try:
        return absence(device, oldest)
    except (DeviceError, UnsupportedError) as error:  # The fault may be temporary, so it is not remembered.
        settings.warn_once(f"cuDNN is installed but does not start, so conv3d and ragged_dot cannot use it: {error}")
        return f"needs cuDNN, which does not start ({error})"


@functools.cache
def absence(device: Device, oldest: Ints) -> str | None:
    """Why no such cuDNN is installed. Searching for it takes milliseconds."""
    try:
        library = handles.for_planning(device, Cudnn)
    except MissingLibraryError as error:
        return str(error)
    if library.release < oldest:
        return f"needs cuDNN {'.'.join(map(str, oldest))} or later, and this is {library.version}"
    return None


def pinned(array: View) -> View:
    """The same array with plain sizes. A plan serves one shape, so a script that runs it can serve no other."""
    return array.strided(symbols.pin(array.shape), symbols.pin(array.strides))


def is_dense(array: View, dtype: DType) -> bool:
    """Whether a plan for this type can take it where it lies."""
    in_order = layout.same_layout(array.shape, array.strides, layout.dense_strides(array.shape, array.itemsize))
    return array.dtype is dtype and in_order and array.address % ALIGNMENT == 0


@functools.lru_cache(maxsize=CACHED_PLANS)
def build(device: Device, recipe: Recipe, rank: int) -> tuple[ExecutionPlan, memory.Memory] | str:
    """Why there is no plan, or the plan and its keeper, which a run reads so that streams and graphs keep the plan."""
    if build.cache_info().misses % CACHED_PLANS == 0:  # Scripts hold plans that this cache has dropped.
        calls.forget_scripts()
    graph = Graph(handles.for_planning(device, Cudnn))
    try:
        recipe.add_to(graph)
        plan = graph.plan_among(lambda each: not each.notes & _UNSOUND and recipe.suits(each), rank, _MOST_WORKSPACE)
    except UnsupportedError as error:
        return build(device, recipe, 0) if rank else f"has no engine for this problem ({error}); leave impl unset"
    return plan, memory.keeper(device, plan)


def run(stream: Queue, recipe: Recipe, rank: int, arrays: Mapping[str, View], result: str) -> None:
    """Run the engine of that rank in cuDNN's advice, or else its first. ``result`` names the array that is written."""
    if isinstance(built := build(stream.device, recipe, rank), str):
        raise UnsupportedError(f"cudnn {built}")
    plan, keeper = built
    if stream.is_dry:
        stream.note_workspace(plan.workspace_bytes)
        return
    reads = [keeper, *(array.memory for name, array in arrays.items() if name != result)]
    writes, workspace = [arrays[result].memory], 0
    if plan.workspace_bytes:
        writes.append(stream.obtain(plan.workspace_bytes + WORKSPACE_ALIGNMENT - memory.ALIGNMENT, "workspace"))
        workspace = writes[-1].address
    stream.submit(
        _execute, (stream, plan, tuple([arrays[name].address for name in plan.names]), workspace), reads, writes
    )


def _execute(stream: StreamState, plan: ExecutionPlan, addresses: Ints, workspace: int) -> None:
    plan.run(handles.of(stream, Cudnn), addresses, round_up(workspace, WORKSPACE_ALIGNMENT))
