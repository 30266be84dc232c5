"""A pytest plugin that ends a run by counting its skips by reason. With -rs, pytest lists each place instead."""

import collections
import textwrap

MOST_REASONS, _WIDTH = 8, 100


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped")
    if not skipped or terminalreporter.hasopt("s"):
        return
    reasons = collections.Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    ranked = sorted(reasons.items(), key=lambda each: (-each[1], each[0]))
    shown, rest = ranked[:MOST_REASONS], ranked[MOST_REASONS:]
    if len(rest) > 1:
        rest = [(f"for {len(rest)} other reasons", sum(count for _, count in rest))]
    terminalreporter.section("skipped, by reason (-rs lists each place)")
    for reason, count in shown + rest:
        terminalreporter.line(f"{count:6} {textwrap.shorten(reason, _WIDTH, placeholder=' ...')}")
