"""Matmul on the vendor's BLAS and BLASLt."""

from typing import Any

from gpurt import symbols
from gpurt.libraries.blas import Blas
from gpurt.libraries.blaslt import Algorithm, BlasLt
from gpurt.libraries.gemm import MAX_WORKSPACE_BYTES, Arrays, Gemm
from gpurt.libraries.handle import MissingLibraryError
from gpurt.ops.matmul.engine import Engine
from gpurt.ops.matmul.problem import MatmulProblem
from gpurt.runtime import Device, Queue, View
from gpurt.runtime.core import handles, scratch
from gpurt.runtime.core.stream_state import StreamState

_CANDIDATES = 12


class _BlasLt(Engine):
    NAME = "blaslt"

    def limitation(self, problem: MatmulProblem) -> str | None:
        try:
            return handles.for_planning(problem.device, BlasLt).refusal(problem.dtype)
        except MissingLibraryError as error:
            return str(error)

    def methods(self, device: Device, gemm: Gemm, every: bool) -> dict[str, str]:
        library = handles.for_planning(device, BlasLt)
        names = [each.name for each in library.algorithms(gemm, _CANDIDATES if every else 1)]
        return {name: f"{library.title} {library.version} in {gemm.a.dtype}, {name}" for name in names}

    def multiply(
        self, method: str | None, gemm: Gemm, alpha: complex, beta: complex, arrays: Arrays[View], stream: Queue
    ) -> bool:
        # A script asks again at each new size, and is guarded on there being an algorithm.
        if not (algorithm := symbols.apply(_algorithm, handles.for_planning(stream.device, BlasLt), gemm, method)):
            return False
        nbytes = symbols.apply(getattr, algorithm, "workspace_bytes")
        _submit(stream, BlasLt, algorithm, nbytes, gemm.scalar(alpha), gemm.scalar(beta), arrays)
        return True


def _algorithm(library: BlasLt, gemm: Gemm, name: str | None) -> Algorithm | None:
    if not (found := library.algorithms(gemm, _CANDIDATES if name else 1)):
        return None
    return next((each for each in found if each.name == name), found[0]) if name else found[0]


class _Blas(Engine):
    NAME = "blas"

    def limitation(self, problem: MatmulProblem) -> str | None:
        try:
            handles.for_planning(problem.device, Blas)
        except MissingLibraryError as error:
            return str(error)
        return None

    def methods(self, device: Device, gemm: Gemm, every: bool) -> dict[str, str]:
        library = handles.for_planning(device, Blas)
        return {"": f"{library.title} {library.version} in {gemm.a.dtype}"}

    def multiply(
        self, method: str | None, gemm: Gemm, alpha: complex, beta: complex, arrays: Arrays[View], stream: Queue
    ) -> bool:
        if not (library := handles.for_planning(stream.device, Blas)).serves(gemm):
            return False
        _submit(stream, Blas, gemm, library.workspace_bytes, gemm.scalar(alpha), gemm.scalar(0), arrays)
        return True


def _submit(
    stream: Queue, kind: type, how: object, nbytes: int, alpha: bytes, beta: bytes, arrays: Arrays[View]
) -> None:
    stream.note_workspace(nbytes)
    addresses = Arrays._make([each and each.address for each in arrays])
    reads = [each.memory for each in arrays[1:] if each]
    stream.submit(_run, (stream, kind, how, nbytes, alpha, beta, addresses), reads, [arrays.d.memory])


def _run(stream: StreamState, kind: Any, how: object, nbytes: int, alpha: bytes, beta: bytes, at: Arrays[int]) -> None:
    """This is all that a repeated call does. The handle and the workspace depend on the stream and on any capture."""
    handle = handles.of(stream, kind)
    workspace, owned = scratch.workspace(stream, nbytes, MAX_WORKSPACE_BYTES)
    with stream.exclusive:
        if owned:
            stream.submit(handle.multiply, (how, alpha, beta, at, workspace, stream.handle), (), owned)
        else:
            handle.multiply(how, alpha, beta, at, workspace, stream.handle)


BLASLT, BLAS = _BlasLt().implementation(), _Blas().implementation()
