"""Compile each kernel's default variants into the cache. With --arch, no GPU is needed."""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor

from gpurt import backends
from gpurt.backends.protocol import Target
from gpurt.cli import display
from gpurt.dispatch.registry import default_variants
from gpurt.jit.build import Variant
from gpurt.jit.cache import DiskCache
from gpurt.runtime.core import devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", action="append", help="such as sm_90a; may be repeated (default: this machine's)")


def run(arguments: argparse.Namespace) -> int:
    targets = [_target(arch) for arch in arguments.arch or [devices.device().info.arch]]
    jobs = [(target.arch, variant) for target in targets for variant in default_variants(target)]
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        rows = list(display.progress(pool.map(_build, jobs), len(jobs), "Compiling"))
    finally:
        pool.shutdown(cancel_futures=True)
    display.table("Kernels", ["arch", "variant", ">registers", ">spills", "from"], rows)
    cache = DiskCache.from_environment()
    if not all(variant.build(arch).from_cache for arch, variant in jobs):
        display.error(f"the kernels compiled, but {cache.folder} did not keep them; is it writable and large enough?")
        return 1
    display.line(f"{len(jobs)} kernels are in {cache.folder}")
    return 0


def _target(arch: str) -> Target:
    """What a device of that architecture looks up in the cache."""
    return backends.for_arch("sm_90a" if arch.strip().lower() == "sm_90" else arch)[1]


def _build(job: tuple[str, Variant]) -> list[str]:
    arch, variant = job
    built = variant.build(arch)
    used = built.kernels[variant.kernel].resources
    return [arch, str(variant), str(used.registers), str(used.spills), "cache" if built.from_cache else "compiler"]
