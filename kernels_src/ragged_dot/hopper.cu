// Ragged dot on Hopper, in 16-bit types.
#include "ragged_dot/hopper.cuh"

using Sink = OutputSink<ResultSlab, View::windows>;
using Shared = Block<Ring<Stage, kStages, kCluster>, Tile, Sink::Slabs>;
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

GPURT_PERSISTENT(kCluster)
ragged_dot(const __grid_constant__ TensorMap lhs, const __grid_constant__ TensorMap rhs,
           const __grid_constant__ TensorMap windows, const __grid_constant__ Problem problem) {
  Shared& block = shared_memory<Shared>();
  if (threadIdx.x == 0) prefetch(lhs), prefetch(rhs);

  auto produce = [&] {
    block.produce(problem.schedule(), *problem.tickets, [&](Tile tile) { return TileLoader(problem, lhs, rhs, tile); });
  };
  auto consume = [&](auto reader) GPURT_INLINED {
    Epilogue<Sink, kRows, GPURT_HELD> epilogue({block.results, problem.out, windows, reader.warpgroup});
    Sums sums = {};
    block.for_each_tile([&](Tile tile) GPURT_INLINED {
      Patch patch{0, tile.row, tile.rows, first_column(tile) + reader.warpgroup * kWgmmaM};
      Biases biases(problem, tile.group, patch.column);
      multiply<Lhs, kRhsMajor, Major::k>(reader, sums, {problem.steps(), tile.rows}, [&] { epilogue.advance(); });
      epilogue.store(patch, sums, biases);
    });
    epilogue.drain();
  };
  block.run<232>(produce, [&] { problem.clear_uncovered_rows(); }, consume);
}
