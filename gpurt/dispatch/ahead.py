"""Compiles the kernels of many calls in parallel, before any of them runs."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import NamedTuple

from gpurt.dispatch.dry_runs import DryRun
from gpurt.dispatch.scripts import Call, NewTensors, Work
from gpurt.jit.build import Build, Variant
from gpurt.jit.pool import BuildPool
from gpurt.operands import outputs
from gpurt.runtime import Device, View
from gpurt.runtime.launch import launching


class _Batch(NamedTuple):
    pool: BuildPool
    builds: dict[tuple[Device, Variant], Future[Build]]


BATCH: ContextVar[_Batch | None] = ContextVar("gpurt_ahead", default=None)


def is_compiling_ahead() -> bool:
    return BATCH.get() is not None


@contextlib.contextmanager
def compiling_ahead() -> Iterator[None]:
    """In this block and this thread, a call launches nothing, and only starts building the kernels that it lacks.

    Its results have their usual layout and undefined values, and a given ``out`` is left untouched. Nothing is traced
    or tuned. Leaving the outermost block waits for the builds. One that fails is left for the real call to raise.
    """
    if is_compiling_ahead():
        yield
        return
    with BuildPool() as pool:
        token = BATCH.set(batch := _Batch(pool, {}))
        try:
            yield
        finally:
            BATCH.reset(token)
    for (device, variant), build in batch.builds.items():
        if not build.exception():
            launching.keep_build(device, variant, build.result())


def missing_variants(call: Call, work: Work, given: list[View]) -> list[Variant]:
    """The kernels that the work would launch and that are not in memory. ``given`` is what ``out`` supplies."""
    if not work.is_traceable or outputs.is_empty(call.output):
        return []
    dry, output = DryRun(call.device), call.output
    specs = call.out.specs(output) if isinstance(call.out, NewTensors) else [part.spec for part in output.parts]
    work.run(output.join([*given, *map(dry.placeholder, specs[len(given) :])]), dry)
    return [variant for variant in dry.variants if not launching.is_built(call.device, variant)]


def start_building(device: Device, variants: list[Variant]) -> None:
    batch = BATCH.get()
    assert batch, "only compiling_ahead() has a pool"
    for variant in variants:
        batch.builds[device, variant] = batch.pool.submit(variant, device.info.arch)


def build_together(device: Device, variants: list[Variant]) -> None:
    """Build a call's kernels in parallel before it runs. Its launches would build them one after another."""
    if len(variants) > 1:
        with compiling_ahead():
            start_building(device, variants)
