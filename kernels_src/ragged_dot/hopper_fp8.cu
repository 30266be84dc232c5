// Ragged dot on Hopper, in fp8. For each stage, a helper warp works out every token's factor: its own
// scale, times the weights' if that varies along k. Otherwise the weights' scales are applied at the end.
#include "gpurt/scales.cuh"
#include "ragged_dot/hopper.cuh"

using Sink = OutputSink<ResultSlab, View::windows>;
using FactorRing = Ring<ScaledOperands<kRows>, kStages, kCluster, kWarpSize>;
using Shared = Block<FactorRing, Tile, Sink::Slabs>;
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

struct Scaling {
  Scales lhs, rhs;

  // Then a block's columns share their scales.
  GPURT_INLINE bool rhs_varies_along_k() const { return rhs.grid.first.column_stride != 0; }
};

// The warps take the stages in turn, so each has three stages' time for its loads.
GPURT_INLINE void supply_factors(Shared& block, const Problem& problem, const Scaling& scaling) {
  constexpr int kEach = kRows / kWarpSize;
  FactorRing::Writer writer{block.ring};
  int stages_to_skip = helper_warp();

  block.for_each_tile([&](Tile tile) GPURT_INLINED {
    const float* weights = scaling.rhs.line(tile.group, smaller(first_column(tile), problem.n - 1));
    u32 lines[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) lines[i] = (tile.row + smaller(i * kWarpSize + lane_index(), tile.rows - 1)) / scaling.lhs.lines;

#pragma unroll 1
    for (int k = 0; k < problem.k; k += kDepth) {
      if (stages_to_skip-- > 0) {
        writer.turn.advance();
        continue;
      }
      stages_to_skip = kHelperWarps - 1;
      float tokens[kEach], weight = scaling.rhs_varies_along_k() ? scaling.rhs.at(weights, k) : 1;
      Matrix<const float> grid = scaling.lhs.grid.first.from(0, k / scaling.lhs.depth);
#pragma unroll
      for (int i = 0; i < kEach; ++i) tokens[i] = grid.data ? grid.at(lines[i], 0) : 1;
      writer.fill([&](auto& stage, Barrier& full) {
#pragma unroll
        for (int i = 0; i < kEach; ++i) stage.factor(i * kWarpSize + lane_index()) = tokens[i] * weight;
        full.arrive();
      });
    }
  });
}

GPURT_PERSISTENT(kCluster)
ragged_dot(const __grid_constant__ TensorMap lhs, const __grid_constant__ TensorMap rhs,
           const __grid_constant__ TensorMap windows, const __grid_constant__ Problem problem,
           const __grid_constant__ Scaling scaling) {
  Shared& block = shared_memory<Shared>();
  if (threadIdx.x == 0) prefetch(lhs), prefetch(rhs);
  problem.prefetch_sizes();

  auto produce = [&] {
    block.produce(problem.schedule(), *problem.tickets, [&](Tile tile) { return TileLoader(problem, lhs, rhs, tile); });
  };
  auto help = [&] {
    supply_factors(block, problem, scaling);
    problem.clear_uncovered_rows();
  };
  auto consume = [&](auto reader) GPURT_INLINED {
    Epilogue<Sink, kRows, 0> epilogue({block.results, problem.out, windows, reader.warpgroup});
    block.for_each_tile([&](Tile tile) GPURT_INLINED {
      Patch patch{0, tile.row, tile.rows, first_column(tile) + reader.warpgroup * kWgmmaM};
      Biases biases(problem, tile.group, patch.column);
      PerColumn<float> scales(patch.column, problem.n, [&](int column) {
        return scaling.rhs_varies_along_k() ? 1 : scaling.rhs.at(scaling.rhs.line(tile.group, column), 0);
      });
      Sums sums;
      multiply_and_promote<Rhs, Lhs>(reader, sums, {problem.steps(), tile.rows});
      epilogue.store(patch, sums, [&](float sum, int i) { return biases(sum * scales.of_sum(i), i); });
    });
    epilogue.drain();
  };
  block.run<224>(produce, help, consume);
}
