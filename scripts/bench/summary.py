"""The headline figures. They are read from the tables of docs/performance.md, so the two cannot disagree."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

TABLE = re.compile(r"^(<!-- (\S+) -->\n)((?:\|.*\n)*)", re.MULTILINE)  # its marker, its name and its lines


class Headline(NamedTuple):
    subject: str
    peer: str
    suite: str
    column: str
    omits: Sequence[str] = ()  # rows that would flatter the mean, or that the label does not fit

    def ratios(self, page: str) -> list[float]:
        (lines,) = (lines for _, name, lines in TABLE.findall(page) if name == self.suite)
        heading, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines.splitlines())
        cells = (row[heading.index(self.column)] for row in body if row[0] not in self.omits)
        return [float(cell) for cell in cells if cell and not cell.startswith("**")]  # The mean is in bold.


_VIDEO = "Video decoders and U-Net training"
MODELS = [
    Headline(_VIDEO, "eager PyTorch", "models-compiled", "gpurt vs PyTorch", ["wan_float32"]),
    Headline(_VIDEO, "torch.compile", "models-compiled", "gpurt vs torch.compile", ["wan_float32"]),
    Headline("Video encoders and other 3-D models", "eager PyTorch", "models-other", "gpurt vs PyTorch"),
    Headline("Wan's denoising step", "eager PyTorch", "denoise", "gpurt vs PyTorch"),
    Headline("Qwen3-30B's experts in training", "transformers", "experts-training", "gpurt vs grouped_mm"),
    Headline("Attention in generate", "sdpa without cuDNN", "generate", "gpurt vs sdpa, no cuDNN"),
]
OPS = [
    Headline("MoE layer", "the faster of vLLM and triton_kernels", "moe-graph", "gpurt vs best peer"),
    Headline("MXFP4 MoE layer", "the faster of Marlin and triton_kernels", "moe-quantized", "quantized vs best peer"),
    Headline("Ragged dot", "the fastest of DeepGEMM, cuBLAS and PyTorch", "ragged", "gpurt vs best peer"),
    Headline("fp8 ragged dot with block scales", "DeepGEMM", "ragged-fp8", "blocks vs DeepGEMM"),
    Headline("conv3d", "autotuned cuDNN", "conv3d", "gpurt vs cuDNN", ["big_batch", "big_sample"]),  # not tuned
    Headline("conv3d's weight gradient", "autotuned cuDNN", "conv3d-weight", "gpurt vs cuDNN"),
    Headline("Attention's forward pass", "cuDNN", "attention", "hopper vs torch cuDNN"),
    Headline("Attention's backward pass at new lengths", "cuDNN", "attention-lengths", "gpurt vs torch cuDNN"),
    Headline(
        "Decoding over paged or uneven caches", "cuDNN on a dense one", "attention-caches", "gpurt vs torch cuDNN"
    ),
    Headline("matmul of aligned shapes", "torch.mm", "matmul", "[n,k] vs torch [n,k]", ["odd_vocab"]),
]


def markdown(page: str) -> str:
    lines = ["| Work | Against | Cases | Geometric mean | Worst | Best |", "|---|---|--:|--:|--:|--:|"]
    for headline in (*MODELS, *OPS):
        ratios = headline.ratios(page)
        figures = " | ".join(f"{of(ratios):.2f}" for of in (statistics.geometric_mean, min, max))
        lines.append(f"| {headline.subject} | {headline.peer} | {len(ratios)} | {figures} |")
    return "\n".join(lines) + "\n"
