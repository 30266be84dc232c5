"""The back ends: the only code that imports a vendor's package or looks for a shared library."""

from gpurt.backends import cpu, cuda, hip
from gpurt.backends.protocol import Backend, Target

GPUS: tuple[Backend, ...] = (cuda, hip)
ALL: tuple[Backend, ...] = (*GPUS, cpu)
BY_NAME = {backend.NAME: backend for backend in ALL}


def for_arch(arch: str) -> tuple[Backend, Target]:
    if not isinstance(arch, str):
        raise TypeError(f"arch must be a string such as 'sm_90a', not {arch!r}")
    for backend in ALL:
        if target := backend.target(arch.strip().lower()):
            return backend, target
    raise ValueError(f"{arch!r} is not an architecture; use a name such as sm_80, sm_90a, gfx942 or cpu")
