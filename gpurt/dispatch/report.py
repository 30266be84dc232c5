"""What this machine offers: the result of ``gpurt.probe``."""

import json
import platform
from dataclasses import asdict, dataclass
from typing import Any

from gpurt import backends
from gpurt.backends.protocol import Backend
from gpurt.dispatch import registry
from gpurt.errors import GpurtError
from gpurt.jit.cache import DiskCache
from gpurt.runtime import Device
from gpurt.runtime.core import devices
from gpurt.version import __version__


@dataclass(frozen=True)
class Report:
    """What ``probe`` found on this machine. Its fields hold only JSON's types.

    - ``version`` and ``python`` are the versions of gpurt and Python.
    - ``default_device`` names ``gpurt.device()``, and is None if that fails.
    - ``devices`` gives each device's DeviceInfo, free memory and peers, and the implementations that typical calls get.
    - ``backends`` says whether each GPU back end has hardware, and why it cannot be used if it cannot.
    - ``libraries`` gives the version and path of each library and compiler, or how to install it.
    - ``cache`` describes the disk cache of kernels.
    - ``problems`` lists what would make a call fail.
    """

    version: str
    python: str
    default_device: str | None
    devices: list[dict[str, Any]]
    backends: list[dict[str, Any]]
    libraries: list[dict[str, Any]]
    cache: dict[str, Any]
    problems: list[str]  # what would make a call fail

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as a dictionary, which is what ``gpurt probe --json`` prints."""
        return asdict(self)


def probe() -> Report:
    """Return a Report of this machine's devices and libraries. A missing one is reported, and raises nothing."""
    problems = [conflict for backend in backends.ALL for conflict in backend.conflicts()]
    found: list[Device] = []
    states = [_try_backend(backend, found) for backend in backends.GPUS]
    default = None
    try:
        default = str(devices.device())
    except (GpurtError, ValueError) as error:
        problems.append(str(error))
    return Report(
        version=__version__,
        python=platform.python_version(),
        default_device=default,
        devices=[_describe(device, found, problems) for device in (*found, devices.host())],
        backends=states,
        libraries=[{"backend": each.NAME, **asdict(library)} for each in backends.ALL for library in each.libraries()],
        cache=_cache(problems),
        problems=list(dict.fromkeys(problems)),
    )


def _try_backend(backend: Backend, found: list[Device]) -> dict[str, Any]:
    problem = None
    try:
        found += devices.of_backend(backend)
    except GpurtError as error:
        problem = str(error)
    return {"name": backend.NAME, "hardware": backend.has_hardware() or problem is None, "problem": problem}


def _describe(device: Device, gpus: list[Device], problems: list[str]) -> dict[str, Any]:
    ops: dict[str, dict[str, str]] = {}
    for op in registry.all_ops():
        try:
            typical = op.examples.typical(device)
            ops[op.name] = {label: op.plan(problem, op.request(None)).impl for label, problem in typical.items()}
        except (GpurtError, ValueError) as error:
            problems.append(str(error))
    free_bytes = peers = None  # They stay so if the driver cannot tell, or the device has no other of its kind.
    try:
        free_bytes, driver = device.memory_info()[0], device.internal.driver
        if others := [other for other in gpus if other.backend == device.backend and other is not device]:
            peers = [str(other) for other in others if driver.reaches(other.internal.driver)]
    except GpurtError as error:
        problems.append(f"{device}: {error}")
    info = json.loads(json.dumps(asdict(device.info)))
    return {"device": str(device), **info, "free_bytes": free_bytes, "peers": peers, "ops": ops}


def _cache(problems: list[str]) -> dict[str, Any]:
    try:
        return DiskCache.from_environment().summary()
    except ValueError as error:
        problems.append(str(error))
        return {}
