"""A benchmark's results: shown in the terminal, and kept in a JSON file for publish.py."""

from __future__ import annotations

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpurt.cli import display

MEAN = "geometric mean"


class Table(NamedTuple):
    title: str
    rows: dict[str, dict[str, float]]  # by workload and column
    ratios: Sequence[Sequence[str]] = ()  # pairs of columns: how much faster the first is than the second
    unit: str = "ms"  # of a column that names none
    outside_mean: Sequence[str] = ()  # rows

    def figures(self) -> dict[str, dict[str, float]]:
        """With the ratios, and the mean if there are enough rows for one."""
        rows = {name: dict(row) for name, row in self.rows.items()}
        averaged = [row for name, row in rows.items() if name not in self.outside_mean]
        if len(averaged) > 2 and self.unit == "ms":
            shared = [column for column in set.intersection(*map(set, averaged)) if not column.endswith("error")]
            rows[MEAN] = {column: statistics.geometric_mean(row[column] for row in averaged) for column in shared}
        for row in rows.values():
            row |= {
                f"{mine} vs {other}": row[other] / row[mine] for mine, other in self.ratios if {mine, other} <= set(row)
            }
        return rows

    def cells(self) -> list[list[str]]:
        """The heading first."""
        rows = self.figures()
        columns = sorted(
            dict.fromkeys(column for row in rows.values() for column in row), key=lambda name: " vs " in name
        )

        def cell(row: Mapping[str, float], column: str) -> str:
            if column not in row:
                return ""
            if column.endswith("error"):
                return f"{row[column]:.1e}"
            digits = 2 if " vs " in column else 0 if column.endswith("MiB") else 1 if self.unit == "µs" else 3
            return f"{row[column]:,.{digits}f}"

        body = [[name, *(cell(row, column) for column in columns)] for name, row in rows.items()]
        return [[f"Times in {self.unit}", *columns], *body]

    def report(self, name: str, path: Path | None) -> None:
        """Show it, and add it to the file. Rows from earlier runs on the same kind of device stay."""
        (first, *columns), *body = self.cells()
        display.table(self.title, [first, *(f">{column}" for column in columns)], body)
        if path:
            tables = load(path) if path.exists() else {}
            earlier = tables[name].rows if name in tables and tables[name].title == self.title else {}
            path.write_text(json.dumps(tables | {name: self._replace(rows=earlier | self.rows)}, indent=1))


def load(path: Path) -> dict[str, Table]:
    return {name: Table(*fields) for name, fields in json.loads(path.read_text()).items()}
