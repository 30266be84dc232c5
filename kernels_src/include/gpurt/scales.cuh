// The scales of a batch of fp8 matrices, each indexed (row of A or column of B, k). gpurt/families/structs.py packs
// them.
#pragma once

#include "gpurt/matrix.cuh"

namespace gpurt {

struct Scales {
  Batch<const float> grid;  // null if there are none
  u32 matrices, lines, depth;  // how many matrices, rows or columns, and elements of k share one scale
  u32 unused;

  // Returns the first of one row's or column's scales, which run along k.
  GPURT_INLINE const float* line(u32 matrix, u32 index) const {
    return grid.from(matrix / matrices, index / lines, 0).data;
  }
  GPURT_INLINE float at(const float* line, u32 k) const {
    return line ? line[k / depth * grid.first.column_stride] : 1;
  }
};

// Steps through one row's or column's scales from stage to stage, without dividing.
template <int kDepth>
struct ScaleCursor {
  const float* at;  // null if there are none
  int stages_left;  // until the next scale

  GPURT_INLINE ScaleCursor(const Scales& scales, const float* line) : at(line), stages_left(scales.depth / kDepth) {}

  GPURT_INLINE void advance(const Scales& scales) {
    if (--stages_left == 0) at += scales.grid.first.column_stride, stages_left = scales.depth / kDepth;
  }
};

}  // namespace gpurt
