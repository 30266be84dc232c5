"""What the GPU back ends share in finding their libraries and starting their drivers."""

import os
from collections.abc import Callable
from typing import Any

from gpurt.backends.protocol import Library
from gpurt.errors import DeviceError


class UnavailableError(DeviceError):
    """``install`` may be a function that gives the remedy. Start-up meets these errors, and usually shows none."""

    def __init__(self, problem: str, install: str | Callable[[], str]) -> None:
        super().__init__(problem)
        self.problem, self._install = problem, install

    @property
    def install(self) -> str:
        return self._install() if callable(self._install) else self._install

    def __str__(self) -> str:
        return f"{self.problem}: {self.install}"


class BadImageError(DeviceError):
    """The driver refused a binary for what it holds."""


def install_extra(name: str) -> str:
    return f'pip install ".[{name}]", in a checkout of gpurt'


def find_package(module: Any, distribution: str) -> tuple[str, str]:
    """The version and folder of the Python package that ``module`` is, or is in."""
    from importlib import metadata  # It is slow to import, and only reports need it.

    folders = getattr(module, "__path__", None) or [os.path.dirname(module.__file__)]
    return metadata.version(distribution), next(iter(folders))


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


def describe(name: str, find: Callable[..., tuple[str, str]], *arguments: Any) -> Library:
    """``find`` returns the library's version and path, or raises UnavailableError."""
    try:
        return Library(name, *find(*arguments))
    except UnavailableError as error:
        return Library(name, problem=error.problem, install=error.install)
