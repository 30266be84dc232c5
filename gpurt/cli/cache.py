"""The commands that fill, show and empty the kernel cache."""

import os
from concurrent.futures import ThreadPoolExecutor

from gpurt import backends
from gpurt.cli import display
from gpurt.dispatch.registry import default_variants
from gpurt.jit.build import Variant
from gpurt.jit.cache import DiskCache
from gpurt.runtime.core import devices


def precompile(arch: list[str] | None) -> int:
    """Compile each kernel's default variants into the cache. With --arch, no GPU is needed."""
    # A Hopper device looks up sm_90a in the cache.
    names = ["sm_90a" if each.strip().lower() == "sm_90" else each for each in arch or [devices.device().info.arch]]
    targets = [backends.for_arch(name)[1] for name in names]
    jobs = [(target.arch, variant) for target in targets for variant in default_variants(target)]
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        rows = list(display.progress(pool.map(_build, jobs), len(jobs), "Compiling"))
    finally:
        pool.shutdown(cancel_futures=True)
    display.table("Kernels", ["arch", "variant", ">registers", ">spills", "from"], rows)
    cache = DiskCache.from_environment()
    if not all(variant.build(name).from_cache for name, variant in jobs):
        display.error(f"the kernels compiled, but {cache.folder} did not keep them; is it writable and large enough?")
        return 1
    display.line(f"{len(jobs)} kernels are in {cache.folder}")
    return 0


def _build(job: tuple[str, Variant]) -> list[str]:
    arch, variant = job
    built = variant.build(arch)
    used = built.kernels[variant.kernel].resources
    return [arch, str(variant), str(used.registers), str(used.spills), "cache" if built.from_cache else "compiler"]


def run(action: str) -> int:
    """Show or empty the kernel cache."""
    cache = DiskCache.from_environment()
    if action == "clear":
        display.line(f"removed {cache.clear()} entries from {cache.folder}")
        return 0
    summary = cache.summary()
    sizes = display.size(int(summary["bytes"])), display.size(cache.max_bytes)
    row = [str(cache.folder), str(summary["entries"]), *sizes]
    display.table("Kernel cache", ["folder", ">entries", ">size", ">limit"], [row])
    return 0
