"""Makes an NVIDIA GPU stand in for an older one, which TESTS_ARCH names.

gpurt sees the older target and its limit on shared memory, which the driver then enforces. Kernels are compiled for
that target, and the driver loads their PTX. Vendors' libraries, and processes that a test starts, see the real GPU.
"""

import os

from gpurt.backends import cuda
from gpurt.backends.cuda import nvrtc

ARCH = os.environ.get("TESTS_ARCH")
_MARK = b"\n// The PTX of this cubin follows.\n"


class _WithPtx(nvrtc.Nvrtc):
    """The cubin stays, since gpurt reads the kernels' signatures from it."""

    def identity(self, arch, uses_toolkit=False):
        return f"{super().identity(arch, uses_toolkit)} with PTX"

    def binary(self, api, handle):
        cubin = super().binary(api, handle)
        return cubin and cubin + _MARK + nvrtc.read(handle, api.nvrtcGetPTXSize, api.nvrtcGetPTX)


class _OlderDriver(cuda.CudaDriver):
    def attribute(self, name):
        major, minor = divmod(int(ARCH.removeprefix("sm_")), 10)
        older = {
            "COMPUTE_CAPABILITY_MAJOR": major,
            "COMPUTE_CAPABILITY_MINOR": minor,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": cuda.target(ARCH).shared_bytes,
            "CLUSTER_LAUNCH": 0,
        }
        return older[name] if name in older else super().attribute(name)

    def load_module(self, binary):
        return super().load_module(binary.rpartition(_MARK)[2])


def install():
    if ARCH not in ("sm_75", "sm_80", "sm_86", "sm_87", "sm_89"):
        raise SystemExit(f"TESTS_ARCH is {ARCH!r}; use sm_75, sm_80, sm_86, sm_87 or sm_89")
    if not cuda.has_hardware():
        raise SystemExit("TESTS_ARCH needs an NVIDIA GPU of that architecture or a later one")
    cuda.COMPILER, cuda.open = _WithPtx(), _OlderDriver
