// The scales of a batch of fp8 matrices, each indexed (row of A or column of B, k). gpurt/ops/matrices.py packs them.
#pragma once

#include "gpurt/matrix.cuh"

namespace gpurt {

struct Scales {
  Batch<const float> grid;  // null if there are none
  u32 matrices, lines, depth;  // that share one scale
  u32 unused;

  // The scales along k of one row or column.
  GPURT_INLINE const float* line(u32 matrix, u32 index) const {
    return grid.from(matrix / matrices, index / lines, 0).data;
  }
  GPURT_INLINE float at(const float* line, u32 k) const {
    return line ? line[k / depth * grid.first.column_stride] : 1;
  }
};

// Follows a line of scales from stage to stage, without dividing.
template <int kDepth>
struct ScaleCursor {
  const float* at;  // null if there are none
  int stages_left;  // before it moves on

  GPURT_INLINE ScaleCursor(const Scales& scales, const float* line) : at(line), stages_left(scales.depth / kDepth) {}

  GPURT_INLINE void advance(const Scales& scales) {
    if (--stages_left == 0) at += scales.grid.first.column_stride, stages_left = scales.depth / kDepth;
  }
};

}  // namespace gpurt
