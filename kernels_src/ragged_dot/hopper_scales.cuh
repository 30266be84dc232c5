// The scales of the fp8 kernels. The helpers copy each token's scale into every stage. They also copy the weights'
// scales, if every 128 columns share one.
#pragma once

#include "gpurt/scales.cuh"
#include "ragged_dot/hopper.cuh"

using ScalePipeline = Pipeline<ScaledOperands<kRows, kWeightBoxes>, kStages, kCluster, kHelperThreads>;

struct Scaling {
  Scales lhs, rhs;

  // Weight scales that differ by column are constant along k, and the epilogue applies them.
  GPURT_INLINE bool differs_by_column() const { return rhs.grid.first.row_stride != 0 && rhs.lines % 128 != 0; }
};

// Either each token has its own scale, or all tokens share one. A main loop that reads them only once gets them in the
// last stage alone.
template <bool kInEveryStage = true>
class ScaleCopier {
 public:
  GPURT_INLINE ScaleCopier(const Problem& problem, const Scaling& scaling, Tile tile, WeightColumns columns)
      : scaling_(scaling),
        tokens_(scaling.lhs, or_unscaled(scaling.lhs.grid.first.from(tile.row + helper_thread(), 0).data)),
        weights_(scaling.rhs, or_unscaled(scaling.differs_by_column() ? nullptr : line_of_box(problem, tile, columns))),
        next_token_(opaque(kHelperThreads * scaling.lhs.grid.first.row_stride)),
        offset_(opaque(4 * ScalePipeline::Stage::place_of(helper_thread()))),
        rows_(opaque(tile.rows - helper_thread())),
        last_step_(problem.steps() - 1) {}

  GPURT_INLINE void copy(ScalePipeline::Stage& stage, int step) {
    if (!kInEveryStage && step < last_step_) return;
    const float* scale = tokens_.at;
#pragma unroll
    for (int row = 0; row < kRows; row += kHelperThreads, scale += next_token_) {
      if (row < rows_) copy_word_async(shared_address(stage.b_scales) + offset_ + 4 * row, scale);
    }
    if (helper_thread() < kWeightBoxes) copy_word_async(shared_address(&stage.a_scales[helper_thread()]), weights_.at);
    tokens_.advance(scaling_.lhs), weights_.advance(scaling_.rhs);
  }

 private:
  static GPURT_INLINE const float* or_unscaled(const float* line) { return line ? line : &kUnscaled; }

  GPURT_INLINE const float* line_of_box(const Problem& problem, Tile tile, WeightColumns columns) const {
    return scaling_.rhs.line(tile.group, smaller(columns.at(helper_thread() % kWeightBoxes * kWgmmaM), problem.n - 1));
  }

  const Scaling& scaling_;
  ScaleCursor<kDepth> tokens_, weights_;
  i64 next_token_;
  u32 offset_;  // of this thread's first scale among a stage's
  int rows_, last_step_;
};
