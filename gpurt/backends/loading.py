"""What the GPU back ends share in finding their libraries and starting their drivers."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from gpurt.backends.protocol import Library
from gpurt.errors import DeviceError


class UnavailableError(DeviceError):
    def __init__(self, problem: str, install: str) -> None:
        super().__init__(f"{problem}: {install}")
        self.problem, self.install = problem, install


def install_extra(name: str) -> str:
    return f'pip install ".[{name}]", in a checkout of gpurt'


def installed_version(distribution: str) -> str:
    from importlib import metadata  # slow to import, and only reports need it

    return metadata.version(distribution)


def forked_error(vendor: str) -> DeviceError:
    return DeviceError(
        f"{vendor} was started before this process was forked, so it cannot be used here; "
        "fork before the first use of a GPU, or use multiprocessing's 'spawn' start method"
    )


class AfterFork:
    """Takes the place of a driver's functions in a forked child, where they would hang or fail obscurely."""

    def __init__(self, vendor: str) -> None:
        self._vendor = vendor

    def __getattr__(self, name: str) -> Any:
        raise forked_error(self._vendor)


def is_hidden(*variables: str) -> bool:
    """Whether one of these variables hides every GPU."""
    return any(os.environ.get(variable, "0").strip() in ("", "-1") for variable in variables)


def loaded_paths(name: str) -> list[str]:
    """The files of the shared libraries with this name that the process has loaded."""
    with open("/proc/self/maps") as maps:
        paths = (line.split(maxsplit=5)[-1].strip() for line in maps)
        return sorted({path for path in paths if os.path.basename(path).startswith(f"lib{name}.so")})


def describe_each(describers: Mapping[str, Callable[[], tuple[str, str]]]) -> list[Library]:
    """Each describer gives its library's version and path."""
    found = []
    for name, describe in describers.items():
        try:
            found.append(Library(name, *describe()))
        except UnavailableError as error:
            found.append(Library(name, problem=error.problem, install=error.install))
    return found
