"""Put the results of `python scripts/bench --json FILE` into docs/performance.md, and draw the README's chart.

It replaces the table under `<!-- SUITE -->` for each suite in the file, and then the summary. It needs matplotlib.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
sys.path.insert(1, str(DOCS.parent))

import matplotlib  # noqa: E402
import summary  # noqa: E402
import tables  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from tables import MEAN, Table  # noqa: E402

_AHEAD, _BEHIND, _LINES = "#2b6cb0", "#c05621", "#555555"


def markdown(table: Table) -> str:
    heading, *body = table.cells()
    body = [[f"**{cell}**" if row[0] == MEAN and cell else cell for cell in row] for row in body]
    lines = [f"| {' | '.join(row)} |\n" for row in (heading, *body)]
    return "".join([lines[0], f"|---|{'--:|' * (len(heading) - 1)}\n", *lines[1:]])


def draw(page: str, path: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gpurt", "font.size": 9})
    groups = {"Models and parts of models": summary.MODELS, "Single layers and ops": summary.OPS}
    heights = [len(headlines) for headlines in groups.values()]
    figure = Figure(figsize=(9.5, 0.27 * sum(heights) + 1.2), layout="constrained")
    for axes, (title, headlines) in zip(
        figure.subplots(len(groups), sharex=True, height_ratios=heights), groups.items(), strict=True
    ):
        for place, headline in enumerate(headlines):
            mean = statistics.geometric_mean(ratios := headline.ratios(page))
            axes.barh(place, mean, color=_AHEAD if round(mean, 2) >= 1 else _BEHIND, height=0.65)
            axes.plot([min(ratios), max(ratios)], [place] * 2, "|-", color="black", linewidth=0.8, markersize=4)
            axes.annotate(f"{mean:.2f}x", (0, place), (4, 0), textcoords="offset points", va="center", color="white")
        axes.set_yticks(range(len(headlines)), [f"{each.subject}, against {each.peer}" for each in headlines])
        axes.set_title(title, loc="left", fontweight="bold")
        axes.axvline(1, color=_LINES, linewidth=0.8, linestyle="--", zorder=0)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(
        "Times as fast as the peer on a Hopper GPU. A bar is the geometric mean, and a line spans the cases.", size=9
    )
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def with_tables(page: str, new: dict[str, str]) -> str:
    if unknown := new.keys() - {name for _, name, _ in summary.TABLE.findall(page)}:
        raise SystemExit(f"docs/performance.md has no place for {', '.join(sorted(unknown))}")
    return summary.TABLE.sub(lambda found: found[1] + new.get(found[2], found[3]), page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    results, path = tables.load(parser.parse_args().file), DOCS / "performance.md"
    page = with_tables(path.read_text(), {suite: markdown(table) for suite, table in results.items()})
    path.write_text(with_tables(page, {"summary": summary.markdown(page)}))
    draw(page, DOCS / "speed.svg")


if __name__ == "__main__":
    main()
