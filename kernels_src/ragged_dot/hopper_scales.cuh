// The scales of the fp8 kernels. The helpers copy each token's scale into every stage. They also copy the weights'
// scale, if a block's columns all share one.
#pragma once

#include "gpurt/scales.cuh"
#include "ragged_dot/hopper.cuh"

using ScalePipeline = Pipeline<ScaledOperands<kRows>, kStages, kCluster, kHelperThreads>;

struct Scaling {
  Scales lhs, rhs;

  // Weight scales that differ by column are constant along k, and the epilogue applies them.
  GPURT_INLINE bool differs_by_column() const { return rhs.grid.first.row_stride != 0 && rhs.lines % kColumns != 0; }
};

__device__ const float kUnscaled = 1;

GPURT_INLINE void copy_scale_async(u32 to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(to), "l"(from) : "memory");
}

// This loop must neither divide nor wait for a load, or it would be the kernel's bottleneck. Either each token has its
// own scale, or all tokens share one.
template <class Shared>
GPURT_INLINE void supply_scales(Shared& block, const Problem& problem, const Scaling& scaling) {
  ScalePipeline::Producer producer{block.pipeline};
  int thread = helper_thread();
  u32 first_offset =
      opaque(shared_address(&block.pipeline.stages[0].b_scale(thread)) - shared_address(block.pipeline.stages));
  i64 next_token = opaque(kHelperThreads * scaling.lhs.grid.first.row_stride);

  block.for_each_tile([&](Tile tile) GPURT_INLINED {
    const float* of_tokens = scaling.lhs.grid.first.from(tile.row + thread, 0).data;
    const float* of_weights = scaling.rhs.line(tile.group, smaller(first_column(tile), problem.n - 1));
    ScaleCursor<kDepth> tokens(scaling.lhs, of_tokens ? of_tokens : &kUnscaled);
    ScaleCursor<kDepth> weights(scaling.rhs, of_weights && !scaling.differs_by_column() ? of_weights : &kUnscaled);
    int mine = opaque(tile.rows - thread);

#pragma unroll 1
    for (int left = problem.steps() - 1; left >= 0; --left, tokens.advance(scaling.lhs), weights.advance(scaling.rhs)) {
      producer.fill([&](auto& stage, Barrier& full) {
        if (GPURT_ALONG_K || left == 0) {
          const float* scale = tokens.at;
          u32 to = shared_address(&stage) + first_offset;
#pragma unroll
          for (int row = 0; row < kRows; row += kHelperThreads, scale += next_token) {
            if (row < mine) copy_scale_async(to + 4 * row, scale);
          }
          if (thread == 0) copy_scale_async(shared_address(&stage.a_scale), weights.at);
        }
        full.arrive_after_copies();
      });
    }
  });
}
