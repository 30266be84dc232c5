"""An implementation of matmul round an engine: a library or a kernel that multiplies plain matrices."""

import abc
import functools
from collections.abc import Iterator

from gpurt import symbols
from gpurt.backends.protocol import Target
from gpurt.dispatch import Implementation
from gpurt.dispatch.dry_runs import DryRun
from gpurt.errors import UnsupportedError
from gpurt.jit.build import Variant
from gpurt.libraries.gemm import Arguments, Gemm
from gpurt.operands import ScaledView
from gpurt.ops.matmul import recipes
from gpurt.ops.matmul.problem import MatmulOperands, MatmulProblem
from gpurt.runtime import Device, Queue, View


class Engine(abc.ABC):
    NAME: str
    IS_VENDOR_LIBRARY = False

    @abc.abstractmethod
    def limitation(self, problem: MatmulProblem) -> str | None:
        """Why it cannot serve, however the operands are arranged."""

    @abc.abstractmethod
    def methods(self, device: Device, gemm: Gemm, every: bool) -> dict[str, str]:
        """The names and descriptions of its ways to compute this, best guess first. Only ``every`` needs more."""

    @abc.abstractmethod
    def multiply(self, method: str | None, gemm: Gemm, given: Arguments[View], stream: Queue) -> bool:
        """Enqueue the product by that method, or else by the best guess. False if it has no way to compute it."""

    def reservation(self, problem: MatmulProblem) -> str | None:
        """Why it should not serve unless it is asked for."""
        return None

    def default_variants(self, target: Target) -> list[Variant]:
        return []

    def implementation(self) -> Implementation[MatmulProblem, MatmulOperands]:
        return Implementation(
            self.NAME,
            self._runners,
            self._refusal,
            self.default_variants,
            self.reservation,
            is_vendor_library=self.IS_VENDOR_LIBRARY,
        )

    def _refusal(self, problem: MatmulProblem) -> str | None:
        if limitation := self.limitation(problem):
            return limitation
        return None if _Runner(self, problem, None).usual else "has no algorithm for these types and sizes"

    def _runners(self, problem: MatmulProblem) -> Iterator["_Runner"]:
        yield (first := _Runner(self, problem, None))
        yield from (_Runner(self, problem, name) for name in first.methods(every=True) if name != first.name)


class _Runner:
    def __init__(self, engine: Engine, problem: MatmulProblem, method: str | None) -> None:
        self._engine, self._problem, self._method = engine, problem, method
        self._multiply = functools.partial(engine.multiply, method)

    @functools.cached_property
    def usual(self) -> recipes.Execution | None:
        """The dry run that works for a result that gpurt allocates."""
        dry = DryRun(self._problem.device)
        out = dry.result(self._problem.output)
        return recipes.find(self._problem, self._multiply, self._problem.operands(dry.placeholder), out)

    def methods(self, every: bool) -> dict[str, str]:
        gemm = self.usual and self.usual.gemm
        return symbols.decide(self._engine.methods, self._problem.device, gemm, every) if gemm else {}

    @property
    def name(self) -> str:
        return self._method or next(iter(self.methods(every=False)), "")

    @property
    def description(self) -> str:
        return self.methods(every=bool(self._method)).get(self.name, "nothing to multiply")

    def __call__(self, operands: MatmulOperands, out: View | ScaledView, stream: Queue) -> None:
        if not (dry := recipes.find(self._problem, self._multiply, operands, out)):
            strides = (out if isinstance(out, View) else out.data).strides
            raise UnsupportedError(f"matmul: {self._engine.NAME} has no algorithm for an out with strides {strides}")
        recipes.Execution(self._problem, dry.recipe, self._multiply, stream).run(operands, out)
