"""Matmul on the vendor's BLAS and BLASLt."""

from __future__ import annotations

import functools
import zlib

from gpurt.libraries.blas import Blas
from gpurt.libraries.blaslt import MAX_WORKSPACE_BYTES, Algorithm, BlasLt, Product
from gpurt.libraries.gemm import Arguments, Gemm
from gpurt.libraries.handle import MissingLibraryError
from gpurt.ops.matmul.engine import Engine
from gpurt.ops.matmul.problem import MatmulProblem
from gpurt.ops.matmul.steps import Method
from gpurt.runtime import handles, scratch
from gpurt.runtime.buffers import Buffer
from gpurt.runtime.devices import Device
from gpurt.runtime.ordering import Ordered
from gpurt.runtime.streams import Stream

_CANDIDATES = 12


class _BlasLt(Engine):
    NAME = "blaslt"

    def limitation(self, problem: MatmulProblem) -> str | None:
        try:
            return handles.for_planning(problem.device, BlasLt)._refusal(problem.dtype)
        except MissingLibraryError as error:
            return str(error)

    def methods(self, device: Device, gemm: Gemm, every: bool) -> list[Method]:
        library = handles.for_planning(device, BlasLt)
        if not (product := library._prepare(gemm)):
            return []
        found = []
        for algorithm in product.algorithms(_CANDIDATES if every else 1):
            name = f"algorithm {zlib.crc32(algorithm.opaque):08x}"
            description = f"{library._title} {library.version} in {gemm.a.dtype}, {name}"
            found.append(
                Method(name, description, functools.partial(_run_lt, product, algorithm), algorithm.workspace_bytes)
            )
        return found


def _run_lt(
    product: Product, algorithm: Algorithm, arguments: Arguments, reads: list[Buffer], out: Buffer, stream: Stream
) -> None:
    handle = handles.of(stream, BlasLt)
    workspace, owned = scratch.workspace(stream, algorithm.workspace_bytes, MAX_WORKSPACE_BYTES)
    with stream._exclusive:
        stream._submit(*product.work(handle, algorithm, arguments, workspace), reads, [out, *owned])


class _Blas(Engine):
    NAME = "blas"

    def limitation(self, problem: MatmulProblem) -> str | None:
        try:
            handles.for_planning(problem.device, Blas)
        except MissingLibraryError as error:
            return str(error)
        return None

    def methods(self, device: Device, gemm: Gemm, every: bool) -> list[Method]:
        library = handles.for_planning(device, Blas)
        if not library._serves(gemm):
            return []
        nbytes = MAX_WORKSPACE_BYTES * library._takes_workspace
        description = f"{library._title} {library.version} in {gemm.a.dtype}"
        return [Method("", description, functools.partial(_run_blas, gemm, nbytes), nbytes)]


def _run_blas(gemm: Gemm, nbytes: int, arguments: Arguments, reads: list[Buffer], out: Buffer, stream: Stream) -> None:
    handle = handles.of(stream, Blas)
    workspace, owned = scratch.workspace(stream, nbytes, MAX_WORKSPACE_BYTES)
    with stream._exclusive, Ordered(stream, reads, [out, *owned]):
        handle._multiply(gemm, arguments, workspace, nbytes)


BLASLT, BLAS = _BlasLt(), _Blas()
