"""A run ends with a few lines about its skips, however many there are."""

import pytest
from support import finish, start_python

SKIPS = """
import pytest

@pytest.mark.skip(reason="needs a GPU")
@pytest.mark.parametrize("case", range(20))
def test_marked(case): ...

@pytest.mark.parametrize("reason", ["needs a GPU", *(f"rare {number}" for number in range(10))])
def test_at_run_time(reason):
    pytest.skip(reason)

@pytest.mark.xfail(reason="this is no skip")
def test_expected_to_fail():
    assert False
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "test_skips.py").write_text(SKIPS)
    (tmp_path / "test_whole_file.py").write_text('import pytest\npytest.importorskip("absent", reason="needs a GPU")')
    return lambda *options: finish(start_python("-m", "pytest", "-q", "-p", "skip_summary", tmp_path, *options))[0]


@pytest.mark.parametrize("workers", ["0", "1"])
def test_skips_are_counted_by_reason(run, workers):
    lines = run("--numprocesses", workers).partition("skipped, by reason")[2].splitlines()[1:-1]
    rare = [f"1 rare {number}" for number in range(7)]
    assert [line.strip() for line in lines] == ["22 needs a GPU", *rare, "3 for 3 other reasons"]


def test_pytests_own_list_replaces_it(run):
    printed = run("-rs")
    assert "rare 9" in printed
    assert "skipped, by reason" not in printed


def test_this_suite_uses_it(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("skip_summary")
