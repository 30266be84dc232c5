// Ragged dot on Hopper, of 16-bit tokens and fp8 or MXFP4 weights.
#include "ragged_dot/hopper_widening.cuh"

using Sink = OutputSink<ResultSubtile, View::windows>;
constexpr int kHelpers = is_same<WeightScaleCopier, NoCopier> ? 0 : kHelperThreads;
using Shared = Block<Pipeline<WideningStage, kStages, kCluster, kHelpers>, Tile, Sink::Subtiles>;
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

GPURT_PERSISTENT(kCluster)
ragged_dot(const __grid_constant__ TensorMap lhs, const __grid_constant__ TensorMap rhs,
           const __grid_constant__ TensorMap windows, const __grid_constant__ Problem problem,
           const __grid_constant__ WeightScales scales) {
  Shared& block = shared_memory<Shared>();
  if (threadIdx.x == 0) prefetch(lhs), prefetch(rhs);

  auto produce = [&] {
    block.produce(problem.schedule(), *problem.tile_counter,
                  [&](Tile tile) { return TileLoader(problem, lhs, rhs, tile); });
  };
  auto help = [&] {
    auto copier_of = [&](Tile tile) { return WeightScaleCopier(problem, scales, tile.group, WeightColumns::of(tile)); };
    if (kHelpers) block.help(problem.steps(), copier_of);
    problem.clear_uncovered_rows();
  };
  auto consume = [&](auto consumer) GPURT_INLINED {
    Epilogue<Sink, kRows, 0> epilogue({block.results, problem.out, windows, consumer.warpgroup});
    Accumulator acc = {};
    block.for_each_tile([&](Tile tile) GPURT_INLINED {
      OutputTile out_tile{0, tile.row, tile.rows, first_column(tile) + consumer.warpgroup * kWgmmaM};
      Biases biases(problem, tile.group, out_tile.column);
      multiply_widening(consumer, acc, problem, scales, tile, WeightColumns::of(tile));
      epilogue.store(out_tile, acc, biases);
    });
    epilogue.drain();
  };
  block.run<232>(produce, help, consume);
}
