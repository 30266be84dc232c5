"""A script that runs hiprtc once: a JSON request in, the code object out, and the log to standard error."""

import ctypes
import importlib
import json
import os
import resource
import sys
from typing import Any


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    data = bytearray(get_size(program)[1])
    if data:
        get(program, data)
    return bytes(data)


def main() -> int:
    request = json.load(sys.stdin)
    sys.path[:] = request["path"]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    result = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the compiler prints belongs to the log.

    for library in request["libraries"]:
        ctypes.CDLL(library)
    # The parent has chosen the compiler. hip-python's own search could find another, or none.
    paths: Any = importlib.import_module("rocm.bindings.util.paths")
    paths.get_library_path = lambda name: os.fsencode(request["libraries"][-1])
    api = importlib.import_module("rocm.bindings.hiprtc")
    names = [name.encode() for name in request["headers"]]
    texts = [text.encode() or b"\n" for text in request["headers"].values()]
    options = [option.encode() for option in request["options"]]
    source, name = request["source"].encode(), request["name"].encode()
    status, program = api.hiprtcCreateProgram(source, name, len(names), texts, names)
    if not status:
        (status,) = api.hiprtcCompileProgram(program, len(options), options)
        os.write(2, _read(program, api.hiprtcGetProgramLogSize, api.hiprtcGetProgramLog).rstrip(b"\0"))
    if status:
        print(status.name, file=sys.stderr)
        return 1
    with result:
        result.write(_read(program, api.hiprtcGetCodeSize, api.hiprtcGetCode))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
