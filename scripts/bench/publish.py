"""Put the results of `python scripts/bench --json FILE` into docs/performance.md, and draw the README's chart.

It replaces the table under each `<!-- SUITE -->` in that page, and needs matplotlib.
"""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
sys.path.insert(1, str(DOCS.parent))

import matplotlib  # noqa: E402
import tables  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from tables import MEAN, Table  # noqa: E402

# A label, and then the suite, the row and the column of its figure.
BARS = [
    ("Wan's decoder, against PyTorch", "models-compiled", "wan", "gpurt vs PyTorch"),
    ("HunyuanVideo's decoder", "models-compiled", "hunyuan", "gpurt vs PyTorch"),
    ("CogVideoX's decoder", "models-compiled", "cogvideo", "gpurt vs PyTorch"),
    ("LTX's decoder", "models-compiled", "ltx", "gpurt vs PyTorch"),
    ("nnU-Net's training step", "models-compiled", "nnunet", "gpurt vs PyTorch"),
    ("SegResNet's training step", "models-compiled", "segresnet", "gpurt vs PyTorch"),
    ("Qwen3-30B experts, against transformers", "experts", "qwen3_30b_prefill", "gpurt vs grouped_mm"),
    ("the same, forward and backward", "experts-training", "qwen3_30b_prefill", "gpurt vs grouped_mm"),
    ("ragged_dot, against torch._grouped_mm", "ragged", MEAN, "gpurt vs torch"),
    ("in fp8 with row scales, against PyTorch", "ragged-fp8", MEAN, "rows vs torch rows"),
    ("in fp8 with block scales, against DeepGEMM", "ragged-fp8", MEAN, "blocks vs DeepGEMM"),
    ("attention, against PyTorch on cuDNN", "attention", MEAN, "hopper vs torch cuDNN"),
    ("matmul, 8192 cubed, against torch.mm", "matmul", "square_8k", "[n,k] vs torch [n,k]"),
    ("matmul, 50,257 columns, against torch.mm", "matmul", "odd_vocab", "[n,k] vs torch [n,k]"),
    ("top_k, against torch.topk", "top-k", MEAN, "gpurt vs torch"),
]


def markdown(table: Table) -> str:
    heading, *body = table.cells()
    body = [[f"**{cell}**" if row[0] == MEAN and cell else cell for cell in row] for row in body]
    lines = [f"| {' | '.join(row)} |\n" for row in (heading, *body)]
    return "".join([lines[0], f"|---|{'--:|' * (len(heading) - 1)}\n", *lines[1:]])


def draw(results: dict[str, Table], path: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gpurt", "font.size": 9})
    ratios = [results[suite].figures()[row][column] for _, suite, row, column in BARS]
    figure = Figure(figsize=(7.5, 0.27 * len(BARS) + 0.6), layout="constrained")
    axes = figure.add_subplot(xlabel="Times as fast as the peer, on an H100 or an H200", xlim=(0, 1.1 * max(ratios)))
    bars = axes.barh([label for label, *_ in BARS], ratios, color="#2b6cb0", height=0.65)
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="#999999", linewidth=0.8, linestyle="--", zorder=0)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    results, page = tables.load(parser.parse_args().file), DOCS / "performance.md"
    text = page.read_text()
    if missing := set(re.findall(r"^<!-- (\S+) -->$", text, re.MULTILINE)) - results.keys():
        raise SystemExit(f"the file has no results for {', '.join(sorted(missing))}")
    draw(results, DOCS / "speed.svg")
    marked = re.compile(r"^(<!-- (\S+) -->\n)(?:\|.*\n)*", re.MULTILINE)
    page.write_text(marked.sub(lambda found: found[1] + markdown(results[found[2]]), text))


if __name__ == "__main__":
    main()
