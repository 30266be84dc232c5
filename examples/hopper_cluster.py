"""Transpose a matrix with hopper_cluster.cu, which uses a tensor map and clusters. It needs an H100 or later."""

import math
from pathlib import Path

import numpy as np

import gpurt as rt

TILE, CLUSTER, ROWS, COLUMNS = 32, 2, 1000, 1400

values = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)
matrix, out = rt.asarray(values, device=rt.device()), rt.zeros((COLUMNS, ROWS), "float32")
try:
    tiles = rt.tensor_map(matrix, (TILE, TILE))  # TMA reads zeros past the edges.
except rt.UnsupportedError as error:
    raise SystemExit(str(error)) from None

kernel = rt.compile(Path(__file__).with_name("hopper_cluster.cu"), defines={"TILE": TILE})["transpose"]
grid = math.ceil(COLUMNS / (CLUSTER * TILE)) * CLUSTER, math.ceil(ROWS / TILE)
kernel.launch(grid, 256, tiles, out, ROWS, COLUMNS, cluster=CLUSTER)

np.testing.assert_array_equal(out.numpy(), values.T)
print(f"The transpose is exact, from {math.prod(grid)} blocks in clusters of {CLUSTER}.")
