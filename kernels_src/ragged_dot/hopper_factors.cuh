// The scales of the fp8 kernels. For each stage, a helper warp works out every token's factor: its own
// scale, times the weights' if a block's columns share one.
#pragma once

#include "gpurt/scales.cuh"
#include "ragged_dot/hopper.cuh"

using FactorRing = Ring<ScaledOperands<kRows>, kStages, kCluster, kWarpSize>;

struct Scaling {
  Scales lhs, rhs;

  // Then they are constant along k, and are applied at the end.
  GPURT_INLINE bool differs_by_column() const { return rhs.grid.first.row_stride != 0 && rhs.lines % kColumns != 0; }
};

// The warps take the stages in turn, so each has three stages' time for its loads. Even so the loop must stay
// free of divisions: it would be the kernel's limit. Each token has a scale of its own, or all share one.
template <class Shared>
GPURT_INLINE void supply_factors(Shared& block, const Problem& problem, const Scaling& scaling) {
  constexpr int kEach = kRows / kWarpSize;
  FactorRing::Writer writer{block.ring};
  int stages_to_skip = shuffle(helper_warp(), 0), lane = lane_index();
  i64 next_token = opaque(kWarpSize * scaling.lhs.grid.first.row_stride);

  block.for_each_tile([&](Tile tile) GPURT_INLINED {
    ScaleCursor<kDepth> tokens(scaling.lhs, scaling.lhs.grid.first.from(tile.row + lane, 0).data);
    ScaleCursor<kDepth> weights(scaling.rhs, scaling.rhs.line(tile.group, smaller(first_column(tile), problem.n - 1)));
    if (scaling.differs_by_column()) weights.at = nullptr;
    int mine = opaque(tokens.at ? tile.rows - lane : 0);

#pragma unroll 1
    for (int left = problem.steps(); left > 0; --left, tokens.advance(scaling.lhs), weights.advance(scaling.rhs)) {
      if (stages_to_skip-- > 0) {
        writer.turn.advance();
        continue;
      }
      stages_to_skip = kHelperWarps - 1;
      if (!GPURT_ALONG_K && left > 1) {
        writer.fill([](auto&, Barrier& full) { full.arrive(); });
        continue;
      }
      float scales[kEach], weight = weights.at ? *weights.at : 1;
      const float* scale = tokens.at;
#pragma unroll
      for (int i = 0; i < kEach; ++i, scale += next_token) scales[i] = i * kWarpSize < mine ? *scale : 1;
      writer.fill([&](auto& stage, Barrier& full) {
#pragma unroll
        for (int i = 0; i < kEach; ++i) (&stage.factor(lane))[i * kWarpSize] = scales[i] * weight;
        full.arrive();
      });
    }
  });
}
