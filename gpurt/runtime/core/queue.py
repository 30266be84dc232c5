"""Where gpurt's own code sends its work: to a stream, or to a tracer that stands in for one."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpurt.jit.build import Variant
    from gpurt.runtime.core.devices import Device
    from gpurt.runtime.core.memory import Memory


NUMBERS = "numbers from the host"  # the purpose of memory that a Plan does not count as scratch


class Queue(abc.ABC):
    device: Device
    handle: int
    is_dry = False  # If so, it only counts scratch and collects notes, and no kernel need be compiled for it.
    runs_python = False  # It does if it is a real stream of the cpu device.

    @abc.abstractmethod
    def submit(
        self, function: Callable[..., Any], arguments: Sequence[Any], reads: Sequence[Memory], writes: Sequence[Memory]
    ) -> None:
        """Call a function that enqueues work, after the conflicting uses of this memory on other streams.

        Among the arguments, addresses, sizes, this queue and its handle all stand for those of the call that runs.
        """

    @abc.abstractmethod
    def obtain(self, nbytes: int, purpose: str = "scratch") -> Memory:
        """Memory for this call. It is free for other uses once it is dropped."""

    @abc.abstractmethod
    def counters(self) -> Memory:
        """A few words of zeros, for a kernel that leaves them zero."""

    @abc.abstractmethod
    def is_capturing(self) -> bool:
        """A runner's launches must not depend on it, since one script serves calls in and out of captures."""

    def evaluate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """An argument for ``submit`` that is computed from addresses."""
        return function(*arguments)

    def note(self, text: str) -> None:  # noqa: B027
        """Tell ``Plan.explain`` of a copy or an extra pass."""

    def note_workspace(self, nbytes: int) -> None:  # noqa: B027
        """Tell ``Plan.workspace_bytes`` that a step will take a library's workspace from the stream."""

    def note_variant(self, variant: Variant) -> None:  # noqa: B027
        """Tell a dry run of a kernel that the real one would load."""

    def fill(self, memory: Memory, address: int, nbytes: int, byte: int = 0) -> None:
        self.submit(self.device.internal.driver.fill, (address, byte, nbytes, self.handle), [], [memory])
