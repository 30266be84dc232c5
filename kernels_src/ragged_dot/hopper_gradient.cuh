// What Hopper's kernels for a weight gradient have in common. gpurt/ops/ragged_dot/hopper_gradient.py sets the GPURT_
// macros.
//
// A block computes the transpose of 128 columns by kRows rows of one group's matrix, over all that group's
// k, so the order of every sum is fixed. The blocks of a cluster take adjacent columns, and load lhs once.
#pragma once

#include "gpurt/hopper/main_loop.cuh"
#include "gpurt/hopper/output.cuh"
#include "gpurt/hopper/roles.cuh"
#include "ragged_dot/gradient_schedule.cuh"

using namespace gpurt;
using namespace gpurt::hopper;

using In = GPURT_IN;
using Out = GPURT_OUT;
constexpr int kRows = GPURT_ROWS, kCluster = GPURT_CLUSTER;
constexpr int kColumns = kConsumers * kWgmmaM, kDepth = kStageDepth<In>, kBoxWidth = kSwizzleBytes / sizeof(In);

using Stage = Operands<kRows>;
using Sink = OutputSink<Subtile<Out, GPURT_SUBTILE_BYTES>, View::matrices>;

template <int kHelpers>
using SharedWith = Block<Pipeline<Stage, GPURT_STAGES, kCluster, kHelpers>, GradientTile, Sink::Subtiles>;
static_assert(sizeof(SharedWith<0>) == GPURT_SHARED_BYTES);

struct Problem {
  GroupSizes sizes;
  Output<Out> out;
  TileCounter* tile_counter;
  int m, n, k, unused;

  GPURT_INLINE u32 across() const { return ceil_div(n, kColumns * kCluster); }
  GPURT_INLINE GradientSchedule<GPURT_BAND> schedule() const { return {sizes, k, ceil_div(m, kRows), across()}; }
  GPURT_INLINE OutputTile out_tile(GradientTile tile) const {
    int row = tile.place / across() * kRows;
    int column = (tile.place % across() * kCluster + blockIdx.x % kCluster) * kColumns;
    return {tile.group, row, smaller(m - row, kRows), column};
  }
};

// A group is padded in front with zeros, to whole stages. An empty group takes one stage of zeros.
GPURT_INLINE int steps_of(GradientTile tile) { return larger<int>(ceil_div(tile.depth, kDepth), 1); }
GPURT_INLINE int padding_of(GradientTile tile) { return steps_of(tile) * kDepth - tile.depth; }

// Loads either operand or both. A map views its operand as (index, k within a window, window), where window w is a
// stage's worth of k from w on. The first box starts before its window, and so TMA supplies the padding.
template <bool kLoadsLhs, bool kLoadsRhs>
struct Loader {
  const TensorMap &lhs, &rhs;
  GradientTile tile;
  OutputTile out_tile;

  GPURT_INLINE int steps() const { return steps_of(tile); }
  GPURT_INLINE int bytes() const {
    return (kLoadsRhs * kConsumers + kLoadsLhs * ceil_div(out_tile.rows, kBoxWidth)) * sizeof(Box<kDepth>);
  }
  GPURT_INLINE void load(Stage& stage, int step, Barrier& full) const {
    int start = step * kDepth - padding_of(tile), y = smaller(start, 0), z = tile.first_k + larger(start, 0);
#pragma unroll
    for (int i = 0; kLoadsRhs && i < kConsumers; ++i) {
      tma_load(&stage.a[i], rhs, {out_tile.column + i * kWgmmaM, y, z}, full);
    }
#pragma unroll 1
    for (int row = blockIdx.x % kCluster * kBoxWidth; kLoadsLhs && row < out_tile.rows; row += kCluster * kBoxWidth) {
      tma_load_multicast<kCluster>(stage.b.rows[row], lhs, {out_tile.row + row, y, z}, full);
    }
  }
};

// A consumer warpgroup's whole work.
template <class Shared, class Consumer>
GPURT_INLINE void multiply_tiles(Shared& block, Consumer& consumer, const Problem& problem, const TensorMap& out) {
  Epilogue<Sink, kRows, GPURT_HELD> epilogue({block.results, problem.out, out, consumer.warpgroup});
  Accumulator acc = {};
  block.for_each_tile([&](GradientTile tile) GPURT_INLINED {
    OutputTile out_tile = problem.out_tile(tile);
    out_tile.column += consumer.warpgroup * kWgmmaM;
    Extent extent{steps_of(tile), out_tile.rows, smaller(padding_of(tile) / (kDepth / kSlices), kSlices - 1)};
    multiply<In, Major::mn, Major::mn, true>(consumer, acc, extent, [&] { epilogue.advance(); });
    epilogue.store(out_tile, acc, [](float sum, int) { return sum; });
  });
  epilogue.drain();
}
