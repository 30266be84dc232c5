// Ragged dot on Hopper, in fp8. hopper_blocks.cu is faster for tall groups whose scales vary along k.
#include "ragged_dot/hopper_scales.cuh"

using Sink = OutputSink<ResultSlab, View::windows>;
using Shared = Block<ScaleRing, Tile, Sink::Slabs>;
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

GPURT_PERSISTENT(kCluster)
ragged_dot(const __grid_constant__ TensorMap lhs, const __grid_constant__ TensorMap rhs,
           const __grid_constant__ TensorMap windows, const __grid_constant__ Problem problem,
           const __grid_constant__ Scaling scaling) {
  Shared& block = shared_memory<Shared>();
  if (threadIdx.x == 0) prefetch(lhs), prefetch(rhs);

  auto produce = [&] {
    block.produce(problem.schedule(), *problem.tickets, [&](Tile tile) { return TileLoader(problem, lhs, rhs, tile); });
  };
  auto help = [&] {
    supply_scales(block, problem, scaling);
    problem.clear_uncovered_rows();
  };
  auto consume = [&](auto reader) GPURT_INLINED {
    Epilogue<Sink, kRows, 0> epilogue({block.results, problem.out, windows, reader.warpgroup});
    block.for_each_tile([&](Tile tile) GPURT_INLINED {
      Patch patch{0, tile.row, tile.rows, first_column(tile) + reader.warpgroup * kWgmmaM};
      Biases biases(problem, tile.group, patch.column);
      PerColumn<float> scales(patch.column, problem.n, [&](int column) {
        return scaling.differs_by_column() ? scaling.rhs.at(scaling.rhs.line(tile.group, column), 0) : 1;
      });
      Sums sums;
      multiply_and_promote<Rhs, Lhs, GPURT_ALONG_K>(reader, sums, {problem.steps(), tile.rows});
      epilogue.store(patch, sums, [&](float sum, int i) { return biases(sum * scales.of_sum(i), i); });
    });
    epilogue.drain();
  };
  block.run<224>(produce, help, consume);
}
