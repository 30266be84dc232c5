"""An installed gpurt works away from the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.full


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def project(tmp_path):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    copy = tmp_path / "project"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    run("git", "init", "-q", folder=copy)
    run("git", "add", ".", folder=copy)
    run("git", "-c", "user.name=gpurt", "-c", "user.email=", "commit", "-qm", "Snapshot", folder=copy)
    return copy


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_passes_gpurt_check_and_runs_the_first_example(project, tmp_path, route):
    requirement = f"git+{project.as_uri()}"
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, folder=project)
        (requirement,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "env", folder=tmp_path)
    run("env/bin/pip", "install", "--quiet", requirement, folder=tmp_path)
    shutil.rmtree(project)
    assert "checks passed" in run("env/bin/gpurt", "check", "--device", "cpu", folder=tmp_path)
    assert "cuda-python is not installed" in run("env/bin/gpurt", "probe", folder=tmp_path)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert run("env", "GPURT_DEVICE=cpu", "env/bin/python", "-c", example, folder=tmp_path) == "[0. 1. 4. 9.]\n"
