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

// A main loop that reads the scales only once gets them in the last stage alone.
template <bool kInEveryStage = true>
class ScaleCopier {
 public:
  // Either each token has its own scale, or all tokens share one.
  GPURT_INLINE ScaleCopier(const Problem& problem, const Scaling& scaling, Tile tile, WeightColumns columns)
      : ScaleCopier(problem, scaling, tile, columns, scaling.lhs.grid.first.from(tile.row + helper_thread(), 0).data,
                    kHelperThreads * scaling.lhs.grid.first.row_stride) {}

  // For gathered tokens, where row i of the product is token of_row[i].
  GPURT_INLINE ScaleCopier(const Problem& problem, const Scaling& scaling, Tile tile, WeightColumns columns,
                           const int* of_row)
      : ScaleCopier(problem, scaling, tile, columns, line_of_token(scaling, tile, of_row, 0),
                    line_of_token(scaling, tile, of_row, 1) - line_of_token(scaling, tile, of_row, 0)) {}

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
  // `line` holds the scales of this thread's first token, and `next_token` leads from there to those of its next.
  GPURT_INLINE ScaleCopier(const Problem& problem, const Scaling& scaling, Tile tile, WeightColumns columns,
                           const float* line, i64 next_token)
      : scaling_(scaling),
        tokens_(scaling.lhs, or_unscaled(line)),
        weights_(scaling.rhs, or_unscaled(scaling.differs_by_column() ? nullptr : line_of_box(problem, tile, columns))),
        next_token_(opaque(next_token)),
        offset_(opaque(4 * ScalePipeline::Stage::place_of(helper_thread()))),
        rows_(opaque(tile.rows - helper_thread())),
        last_step_(problem.steps() - 1) {}

  static GPURT_INLINE const float* line_of_token(const Scaling& scaling, Tile tile, const int* of_row, int i) {
    return scaling.lhs.line(0, of_row[tile.row + smaller(helper_thread() + i * kHelperThreads, tile.rows - 1)]);
  }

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
