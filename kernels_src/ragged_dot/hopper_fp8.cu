// Ragged dot on Hopper, in fp8. hopper_blocks.cu is faster for tall groups whose scales vary along k.
#include "ragged_dot/hopper_scales.cuh"

using Sink = OutputSink<ResultSubtile, View::windows>;
using Shared = Block<ScalePipeline, Tile, Sink::Subtiles>;
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

GPURT_PERSISTENT(kCluster)
ragged_dot(const __grid_constant__ TensorMap lhs, const __grid_constant__ TensorMap rhs,
           const __grid_constant__ TensorMap windows, const __grid_constant__ Problem problem,
           const __grid_constant__ Scaling scaling) {
  Shared& block = shared_memory<Shared>();
  if (threadIdx.x == 0) prefetch(lhs), prefetch(rhs);

  auto produce = [&] {
    block.produce(problem.schedule(), *problem.tile_counter,
                  [&](Tile tile) { return TileLoader(problem, lhs, rhs, tile); });
  };
  auto help = [&] {
    block.help(problem.steps(), [&](Tile tile) {
      return ScaleCopier<GPURT_ALONG_K>(problem, scaling, tile, WeightColumns::of(tile));
    });
    problem.clear_uncovered_rows();
  };
  auto consume = [&](auto consumer) GPURT_INLINED {
    Epilogue<Sink, kRows, 0> epilogue({block.results, problem.out, windows, consumer.warpgroup});
    block.for_each_tile([&](Tile tile) GPURT_INLINED {
      OutputTile out_tile{0, tile.row, tile.rows, first_column(tile) + consumer.warpgroup * kWgmmaM};
      Biases biases(problem, tile.group, out_tile.column);
      PerColumn<float> scales(out_tile.column, problem.n, [&](int column) {
        return scaling.differs_by_column() ? scaling.rhs.at(scaling.rhs.line(tile.group, column), 0) : 1;
      });
      Accumulator acc;
      multiply_and_promote<Rhs, Lhs, GPURT_ALONG_K>(consumer, acc, {problem.steps(), tile.rows});
      epilogue.store(out_tile, acc, [&](float sum, int i) { return biases(sum * scales.of_acc(i), i); });
    });
    epilogue.drain();
  };
  block.run<224>(produce, help, consume);
}
