"""An implementation of matmul round an engine: a library or kernel that multiplies plain matrices."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterator

from gpurt.backends.protocol import Target
from gpurt.errors import UnsupportedError
from gpurt.jit.build import Variant
from gpurt.libraries.gemm import Gemm
from gpurt.ops.matmul import staging
from gpurt.ops.matmul.problem import MatmulOperands, MatmulProblem
from gpurt.ops.matmul.steps import Method
from gpurt.ops.outputs import arrays_of
from gpurt.ops.scaled import Scaled
from gpurt.ops.specs import Spec
from gpurt.runtime.arrays import Array
from gpurt.runtime.devices import Device
from gpurt.runtime.streams import Stream

_CACHED_STAGINGS = 1024


class Engine(abc.ABC):
    NAME: str

    @abc.abstractmethod
    def limitation(self, problem: MatmulProblem) -> str | None:
        """Why it cannot serve, however the operands are arranged."""

    @abc.abstractmethod
    def methods(self, device: Device, gemm: Gemm, every: bool) -> list[Method]:
        """Its ways to compute this, the best guess first. Without ``every``, that one is enough."""

    def default_variants(self, target: Target) -> list[Variant]:
        return []

    def refusal(self, problem: MatmulProblem) -> str | None:
        if limitation := self.limitation(problem):
            return limitation
        staged = _stage(self, problem, Spec.dense(problem.shape, problem.out_type), None)
        return None if staged else "has no algorithm for these types and sizes"

    def runners(self, problem: MatmulProblem) -> Iterator[_Runner]:
        yield (first := _Runner(self, problem, None))
        if first.gemm:
            others = (method.name for method in self.methods(problem.device, first.gemm, every=True))
            yield from (_Runner(self, problem, name) for name in dict.fromkeys(others) if name != first.name)


@functools.lru_cache(maxsize=_CACHED_STAGINGS)
def _stage(engine: Engine, problem: MatmulProblem, out: Spec, name: str | None) -> staging.Staging | None:
    def choose(gemm: Gemm) -> Method | None:
        methods = engine.methods(problem.device, gemm, every=name is not None)
        return next((method for method in methods if method.name == name), methods[0] if methods else None)

    return staging.stage(problem, out, choose)


class _Runner:
    def __init__(self, engine: Engine, problem: MatmulProblem, name: str | None) -> None:
        self._engine, self._problem, self._asked = engine, problem, name
        self._usual_out = Spec.dense(problem.shape, problem.out_type)
        staged = self._staged_for(self._usual_out)
        self._script, self.gemm, method = staged.script, staged.gemm, staged.method
        self.name = method.name if method else ""
        self.description = "; ".join([method.description if method else "nothing to multiply", *self._script.notes])
        self.workspace_bytes = self._script.scratch_bytes + (method.workspace_bytes if method else 0)

    def _staged_for(self, out: Spec) -> staging.Staging:
        if staged := _stage(self._engine, self._problem, out, self._asked):
            return staged
        raise UnsupportedError(f"matmul: {self._engine.NAME} has no algorithm for an out with strides {out.strides}")

    def __call__(self, operands: MatmulOperands, out: Array | Scaled, stream: Stream) -> None:
        results = arrays_of(out)
        script = self._script if (spec := Spec.of(results[0])) == self._usual_out else self._staged_for(spec).script
        script.run([*operands.arrays().values(), *results], stream)
