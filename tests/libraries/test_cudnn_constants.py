"""cuDNN's constants and signatures are held against its header."""

import importlib.metadata
import re

import pytest

from gpurt.libraries import cudnn_constants as constants
from gpurt.libraries.cudnn import Cudnn


@pytest.fixture(scope="module")
def header():
    try:
        path = importlib.metadata.distribution("nvidia-cudnn-cu13").locate_file("nvidia/cudnn/include/cudnn_graph.h")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the header in nvidia-cudnn-cu13, which --full installs")
    return path.read_text()


def test_constants(header):
    ours = {**constants.VALUES, **constants.NAMING.statuses}
    ours |= {f"BACKEND_{name}_DESCRIPTOR": value for name, value in constants.DESCRIPTORS.items()}
    ours |= {f"TYPE_{name}": value for name, value in constants.TYPES.items()}
    for kind, attributes in constants.ATTRIBUTES.items():
        ours |= {f"ATTR_{kind.replace('BACKWARD', 'BWD')}_{name}": value for name, (value, _) in attributes.items()}
    theirs = dict(re.findall(r"^\s*CUDNN_(\w+)(?: +CUDNN_DEPRECATED_ENUM)? *= *(\d+)", header, re.MULTILINE))
    theirs |= re.findall(r"CUDNN_(CROSS_CORRELATION) = (\d+)", header)  # Its enumeration is on one line.
    assert ours == {name: int(theirs[name]) for name in ours}


def test_signatures(header):
    def letter(parameter):
        if re.search(r"\*|Handle_t|Descriptor_t|Stream_t", parameter):
            return "p"
        return "l" if "int64_t" in parameter else "z" if "size_t" in parameter else "i"

    for name, signature in Cudnn.SIGNATURES.items():
        parameters = re.search(rf"^cudnn{name}\(([^)]*)\)", header, re.MULTILINE)[1]
        assert "".join(map(letter, parameters.split(","))) == signature, name
