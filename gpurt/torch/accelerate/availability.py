"""Whether gpurt can run on a GPU at all. A model that worked must keep working without the back end or its compiler."""

import functools

import torch

import gpurt
from gpurt import backends, settings
from gpurt.errors import GpurtError


@functools.cache
def has_kernels(device: torch.device) -> bool:
    try:
        arch = gpurt.device(f"{'hip' if torch.version.hip else 'cuda'}:{device.index or 0}").info.arch
        backend, target = backends.for_arch(arch)
        backend.COMPILER.identity(target.arch)
    except GpurtError as error:
        warn_of(error)
        return False
    return True


def warn_of(error: Exception) -> None:
    settings.warn_once(f"accelerate: PyTorch's kernels run where gpurt's cannot: {error}")
