"""The commands that fill, show and empty the kernel cache."""

from gpurt import backends
from gpurt.cli import display
from gpurt.dispatch import registry
from gpurt.jit.build import Build, Variant
from gpurt.jit.cache import DiskCache
from gpurt.jit.pool import BuildPool
from gpurt.runtime.core import devices


def precompile(arch: list[str] | None, op: list[str] | None) -> int:
    """Compile each kernel's default variants into the cache. With --arch, no GPU is needed."""
    ops = registry.selected(op)
    targets = dict.fromkeys(backends.for_arch(name)[1] for name in arch or [devices.device().info.arch])
    jobs = [(target.arch, variant) for target in targets for variant in registry.default_variants(target, ops)]
    rows = []
    with BuildPool() as pool:
        builds = [pool.submit(variant, name) for name, variant in jobs]
        for (name, variant), build in zip(jobs, builds, strict=True):
            rows.append(_row(name, variant, build.result()))
            display.log_progress(len(rows), len(jobs), f"{name} {variant}")
    display.table("Kernels", ["arch", "variant", ">registers", ">spills", "from"], rows)
    cache = DiskCache.from_environment()
    if not all(variant.build(name).from_cache for name, variant in jobs):
        display.error(f"the kernels compiled, but {cache.folder} did not keep them; is it writable and large enough?")
        return 1
    display.line(f"{len(jobs)} kernels are in {cache.folder}")
    return 0


def _row(arch: str, variant: Variant, built: Build) -> list[str]:
    used = built.kernels[variant.kernel].resources
    return [arch, str(variant), str(used.registers), str(used.spills), "cache" if built.from_cache else "compiler"]


def run(action: str, as_json: bool) -> int:
    """Show or empty the kernel cache."""
    cache = DiskCache.from_environment()
    if action == "clear":
        removed = cache.clear()
        if as_json:
            display.as_json({"folder": str(cache.folder), "removed": removed})
        else:
            display.line(f"removed {removed} entries from {cache.folder}")
    elif as_json:
        display.as_json(cache.summary())
    else:
        summary = cache.summary()
        sizes = display.size(int(summary["bytes"])), display.size(cache.max_bytes)
        row = [str(cache.folder), str(summary["entries"]), *sizes]
        display.table("Kernel cache", ["folder", ">entries", ">size", ">limit"], [row])
    return 0
