// The scales of a batch of quantized matrices, each indexed (row of A or column of B, k). gpurt/families/structs.py
// packs them.
#pragma once

#include "gpurt/matrix.cuh"
#include "gpurt/numbers.cuh"

namespace gpurt {

template <class T>
struct ScalesIn {
  Batch<const T> grid;  // null if there are none
  u32 matrices, lines, depth;  // how many matrices, rows or columns, and elements of k share one scale
  u32 unused;

  // Returns the first of one row's or column's scales, which run along k.
  GPURT_INLINE const T* line(u32 matrix, u32 index) const {
    return grid.from(matrix / matrices, index / lines, 0).data;
  }
  GPURT_INLINE float at(const T* line, u32 k) const {
    return line ? convert<float>(line[k / depth * grid.first.column_stride]) : 1;
  }
};

using Scales = ScalesIn<float>;

template <class Codes>
using ScalesOf = ScalesIn<Select<is_same<Codes, e2m1x2>, e8m0fnu, float>>;

__device__ const float kUnscaled = 1;  // for a kernel that must have a scale to copy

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
