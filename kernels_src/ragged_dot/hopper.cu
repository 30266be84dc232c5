// Ragged dot on Hopper, in 16-bit types.
#include "ragged_dot/hopper.cuh"

using Sink = OutputSink<ResultSubtile, View::windows>;
using Shared = Block<Pipeline<Stage, kStages, kCluster>, Tile, Sink::Subtiles>;
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

GPURT_PERSISTENT(kCluster)
ragged_dot(const __grid_constant__ TensorMap lhs, const __grid_constant__ TensorMap rhs,
           const __grid_constant__ TensorMap windows, const __grid_constant__ Problem problem) {
  Shared& block = shared_memory<Shared>();
  if (threadIdx.x == 0) prefetch(lhs), prefetch(rhs);

  auto produce = [&] {
    block.produce(problem.schedule(), *problem.tile_counter,
                  [&](Tile tile) { return TileLoader(problem, lhs, rhs, tile); });
  };
  auto consume = [&](auto consumer) GPURT_INLINED {
    Epilogue<Sink, kRows, GPURT_HELD> epilogue({block.results, problem.out, windows, consumer.warpgroup});
    Accumulator acc = {};
    block.for_each_tile([&](Tile tile) GPURT_INLINED {
      OutputTile out_tile{0, tile.row, tile.rows, first_column(tile) + consumer.warpgroup * kWgmmaM};
      Biases biases(problem, tile.group, out_tile.column);
      multiply<Lhs, kRhsMajor, Major::k>(consumer, acc, {problem.steps(), tile.rows}, [&] { epilogue.advance(); });
      epilogue.store(out_tile, acc, biases);
    });
    epilogue.drain();
  };
  block.run<232>(produce, [&] { problem.clear_uncovered_rows(); }, consume);
}
