// Ragged dot on Hopper, of 16-bit tokens and fp8 weights. The weights are widened exactly on their way to
// wgmma's registers, and each stage's product is added to the total, times its scales.
#include "gpurt/scales.cuh"
#include "ragged_dot/hopper.cuh"

using Sink = OutputSink<ResultSubtile, View::windows>;
using WeightPipeline = Pipeline<Stage, kStages, kCluster>;
using Shared = Block<WeightPipeline, Tile, Sink::Subtiles>;
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

// Widens this thread's A fragment for one slice, which is 16 elements of k.
GPURT_INLINE Chunk<u32> widen_weights(Box<kWgmmaM>& box, int slice) {
  Chunk<u32> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    auto codes = static_cast<Vector<Rhs, 2>*>(
        box.chunk(Accumulator::m(0), slice))[i % 2 * 8 * kSwizzleBytes / 2 + Accumulator::n(2 * i) / 2];
    pairs.items[i] = bit_cast<u32>(widen_pair<Lhs>(codes.items[0], codes.items[1]));
  }
  return pairs;
}

template <int kUsed>
GPURT_INLINE void multiply_widening(WeightPipeline::Consumer& consumer, Accumulator& total, int steps,
                                    const Scales& scales, ScaleCursor<kDepth> (&cursors)[2]) {
  auto read = [&](int i) { return cursors[i].at ? *cursors[i].at : 1; };
  float next[2] = {read(0), read(1)};  // a stage early, to hide the latency
  Accumulator part = {};
#pragma unroll 1
  for (int left = steps - 1; left >= 0; --left) {
    float factors[2] = {next[0], next[1]};
    for (int i = 0; i < 2 && left > 0; ++i) cursors[i].advance(scales), next[i] = read(i);
    Stage& stage = consumer.stage();
    consumer.wait();
    int slot = consumer.advance();
#pragma unroll
    for (int box = 0; box < kTokenBoxes; ++box) {
      Chunk<u32> weights[kSlices];
#pragma unroll
      for (int i = 0; i < kSlices; ++i) weights[i] = widen_weights(stage.a[consumer.warpgroup], box * kSlices + i);
      Descriptor<Major::k> tokens(stage.b.rows[box * kRows]);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kSlices; ++i) wgmma<Lhs, kUsed>(part, weights[i], tokens, i, box > 0 || i > 0);
      wgmma_commit();
    }
    wgmma_wait<0>();
    fence_operands(part);
    consumer.release(slot);
#pragma unroll
    for (int i = 0; i < kUsed / 2; ++i) total.values[i] += part.values[i] * factors[i / 2 % 2];
  }
}

GPURT_PERSISTENT(kCluster)
ragged_dot(const __grid_constant__ TensorMap lhs, const __grid_constant__ TensorMap rhs,
           const __grid_constant__ TensorMap windows, const __grid_constant__ Problem problem,
           const __grid_constant__ Scales scales) {
  Shared& block = shared_memory<Shared>();
  if (threadIdx.x == 0) prefetch(lhs), prefetch(rhs);

  auto produce = [&] {
    block.produce(problem.schedule(), *problem.tile_counter,
                  [&](Tile tile) { return TileLoader(problem, lhs, rhs, tile); });
  };
  auto consume = [&](auto consumer) GPURT_INLINED {
    Epilogue<Sink, kRows, 0> epilogue({block.results, problem.out, windows, consumer.warpgroup});
    block.for_each_tile([&](Tile tile) GPURT_INLINED {
      OutputTile out_tile{0, tile.row, tile.rows, first_column(tile) + consumer.warpgroup * kWgmmaM};
      Biases biases(problem, tile.group, out_tile.column);
      auto line = [&](int i) {
        return scales.line(tile.group, smaller(out_tile.column + Accumulator::m(i), problem.n - 1));
      };
      ScaleCursor<kDepth> cursors[2] = {{scales, line(0)}, {scales, line(2)}};
      Accumulator acc = {};
      dispatch_width<kRows>(tile.rows, [&](auto width) GPURT_INLINED {
        multiply_widening<decltype(width)::kValue>(consumer, acc, problem.steps(), scales, cursors);
      });
      epilogue.store(out_tile, acc, biases);
    });
    epilogue.drain();
  };
  block.run<224>(produce, [&] { problem.clear_uncovered_rows(); }, consume);
}
