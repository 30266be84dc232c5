// The scales of a batch of fp8 matrices, each indexed (row of A or column of B, k). gpurt/ops/matrices.py packs them.
#pragma once

#include "gpurt/matrix.cuh"

namespace gpurt {

struct Scales {
  Batch<const float> grid;  // null if there are none
  u32 matrices, lines, depth;  // that share one scale
  u32 unused;

  // The scales along k of one row or column.
  GPURT_INLINE const float* line(u32 matrix, u32 index) const { return grid.from(matrix / matrices, index / lines, 0).data; }
  GPURT_INLINE float at(const float* line, u32 k) const { return line ? line[k / depth * grid.first.column_stride] : 1; }
};

}  // namespace gpurt
