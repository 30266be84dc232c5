"""Matmul on the vendor's BLAS and BLASLt."""

from typing import Any

from gpurt import symbols
from gpurt.libraries.blas import Blas
from gpurt.libraries.blaslt import Algorithm, BlasLt
from gpurt.libraries.gemm import MAX_WORKSPACE_BYTES, Arguments, Gemm
from gpurt.libraries.handle import MissingLibraryError
from gpurt.ops.matmul import weights
from gpurt.ops.matmul.engine import Engine
from gpurt.ops.matmul.problem import MatmulProblem
from gpurt.runtime import Device, Queue, View
from gpurt.runtime.core import handles, scratch
from gpurt.runtime.core.stream_state import StreamState

_CANDIDATES = 12


class _Library(Engine):
    KIND: Any  # the class of its handles
    IS_VENDOR_LIBRARY = True

    def limitation(self, problem: MatmulProblem) -> str | None:
        try:
            library: Blas | BlasLt = handles.for_planning(problem.device, self.KIND)
        except MissingLibraryError as error:
            return str(error)
        return library.refusal(problem.dtype) if isinstance(library, BlasLt) else None

    def reservation(self, problem: MatmulProblem) -> str | None:
        return "would dequantize all of b on each call" if weights.reads_mxfp4(problem) else None

    def _submit(self, how: object, nbytes: int, gemm: Gemm, given: Arguments[View], stream: Queue) -> None:
        stream.note_workspace(nbytes)
        raw: Any = Arguments._make([*map(gemm.scalar, given[:2]), *(each and each.address for each in given[2:])])
        reads = [each.memory for each in given[3:] if each]
        stream.submit(_run, (stream, self.KIND, how, nbytes, raw), reads, [given.d.memory])


def _run(stream: StreamState, kind: Any, how: object, nbytes: int, given: Arguments[int]) -> None:
    """This is all that a repeated call does. The handle and the workspace depend on the stream and on any capture."""
    handle = handles.of(stream, kind)
    if not nbytes:
        handle.multiply(how, given, 0, stream.handle)
        return
    workspace, owned = scratch.workspace(stream, nbytes, MAX_WORKSPACE_BYTES)
    with stream.exclusive:
        if owned:
            stream.submit(handle.multiply, (how, given, workspace, stream.handle), (), owned)
        else:
            handle.multiply(how, given, workspace, stream.handle)


class _BlasLt(_Library):
    NAME, KIND = "blaslt", BlasLt

    def methods(self, device: Device, gemm: Gemm, every: bool) -> dict[str, str]:
        library = handles.for_planning(device, BlasLt)
        names = [each.name for each in library.algorithms(gemm, _CANDIDATES if every else 1)]
        return {name: f"{library.title} {library.version} in {gemm.a.dtype}, {name}" for name in names}

    def multiply(self, method: str | None, gemm: Gemm, given: Arguments[View], stream: Queue) -> bool:
        # A script asks again at each new size, and is guarded on there being an algorithm.
        if not (algorithm := symbols.apply(_algorithm, handles.for_planning(stream.device, BlasLt), gemm, method)):
            return False
        self._submit(algorithm, symbols.apply(getattr, algorithm, "workspace_bytes"), gemm, given, stream)
        return True


def _algorithm(library: BlasLt, gemm: Gemm, name: str | None) -> Algorithm | None:
    if not (found := library.algorithms(gemm, _CANDIDATES if name else 1)):
        return None
    return next((each for each in found if each.name == name), found[0]) if name else found[0]


class _Blas(_Library):
    NAME, KIND = "blas", Blas

    def methods(self, device: Device, gemm: Gemm, every: bool) -> dict[str, str]:
        library = handles.for_planning(device, Blas)
        return {"": f"{library.title} {library.version} in {gemm.a.dtype}"}

    def multiply(self, method: str | None, gemm: Gemm, given: Arguments[View], stream: Queue) -> bool:
        if not (library := handles.for_planning(stream.device, Blas)).serves(gemm):
            return False
        self._submit(gemm, library.workspace_bytes, gemm, given, stream)
        return True


BLASLT, BLAS = _BlasLt().implementation(), _Blas().implementation()
