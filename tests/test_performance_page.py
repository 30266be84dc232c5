import runpy

from support import ROOT

SUMMARY = runpy.run_path(str(ROOT / "scripts/bench/summary.py"))


def test_the_summary_agrees_with_the_tables():
    page = (ROOT / "docs/performance.md").read_text()
    assert f"<!-- summary -->\n{SUMMARY['markdown'](page)}\n" in page


def test_a_headline_leaves_out_the_mean_empty_cells_and_the_rows_that_it_omits():
    rows = "| ms | a vs b |", "|---|--:|", "| one | 2.00 |", "| two |  |", "| odd | 9.00 |", "| **mean** | **4.24** |"
    page = "\n".join(["<!-- other -->", "| x |", "", "<!-- suite -->", *rows, ""])
    assert SUMMARY["Headline"]("", "", "suite", "a vs b", ["odd"]).ratios(page) == [2.0]
