// A layer's first product on Hopper, of 16-bit tokens: a ragged dot that gathers them and applies the activation.
// With GPURT_KEEPS it also writes a gated activation's inputs, for the backward pass.
#include "moe/gather.cuh"

#if GPURT_WIDENS
#include "ragged_dot/hopper_widening.cuh"
using GatherStage = WideningStage;
#else
#include "gpurt/scales.cuh"
using GatherStage = Stage;
using WeightScales = Scales;  // There are none.
using WeightScaleCopier = NoCopier;
#endif

using PlainSink = OutputSink<ResultSubtile, View::windows>;
using Shared = Block<Pipeline<GatherStage, kStages, kCluster, kHelperThreads>, Tile, PlainSink::Subtiles>;
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

// The sink of a gated activation. Both warpgroups write their subtiles, and then share the work of gating them.
struct GateSink {
  using Subtile = ResultSubtile;

  PlainSink::Subtiles& subtiles;
  const Output<Out>& output;
  const TensorMap& unused;
  int warpgroup;
#ifdef GPURT_KEEPS
  const Matrix<Out>& kept;  // Its rows are whole, aligned chunks.
#endif
  int next = 0;

  // One barrier is enough with two buffers: a thread that reaches the next barrier has finished reading this pair.
  template <class Word>
  GPURT_INLINE void send(OutputTile out_tile, Word word) {
    constexpr int kAcross = kWgmmaM / kPerChunk<Out>, kDown = kConsumers * kWarpgroupThreads / kAcross;
    subtiles[warpgroup][next].write(word);
    sync_consumers();
    int thread = threadIdx.x - kWarpgroupThreads, column = thread % kAcross * kPerChunk<Out>;
    Activation::Columns<Out> where(column, kWgmmaM);
#pragma unroll 1
    for (int row = thread / kAcross; row < out_tile.rows; row += kDown) {
      auto chunk = [&](u32 at) { return subtiles[at / kWgmmaM][next].chunk_at(row, at % kWgmmaM); };
      Chunk<Out> first = chunk(where.first), second = chunk(where.second);
      Chunk<Out> results = Activation::Inputs<Out>(first, second).results();
      if (out_tile.column + column < output.columns) {  // the output's rows are whole chunks
        Matrix<Out> to = output.matrices.first;
        *reinterpret_cast<Chunk<Out>*>(to.data + (out_tile.row + row) * to.row_stride + out_tile.column + column) =
            results;
#ifdef GPURT_KEEPS
        Activation::Columns<Out> in_row(out_tile.column + column, output.columns);
        Out* kept_row = kept.data + (out_tile.row + row) * kept.row_stride;
        *reinterpret_cast<Chunk<Out>*>(kept_row + in_row.first) = first;
        *reinterpret_cast<Chunk<Out>*>(kept_row + in_row.second) = second;
#endif
      }
    }
    next ^= 1;
    __syncwarp();
  }

  GPURT_INLINE void drain() {}
};

GPURT_PERSISTENT(kCluster)
ragged_dot(const __grid_constant__ Tokens tokens, const __grid_constant__ TensorMap rhs,
           const __grid_constant__ TensorMap windows, const __grid_constant__ Problem problem,
#ifdef GPURT_KEEPS
           const __grid_constant__ Matrix<Out> kept,
#endif
           const __grid_constant__ WeightScales scales) {
  Shared& block = shared_memory<Shared>();
  if (threadIdx.x == 0) prefetch(rhs);

  auto produce = [&] { load_weights(block, problem, rhs, [&](Tile tile) { return input_columns(problem, tile); }); };
  auto help = [&] {
    block.help(problem.steps(), [&](Tile tile) {
      WeightScaleCopier of_scales(problem, scales, tile.group, input_columns(problem, tile));
      return TokenCopier(problem, tokens, tile, of_scales);
    });
  };
  auto consume = [&](auto consumer) GPURT_INLINED {
#ifdef GPURT_KEEPS
    Epilogue<GateSink, kRows, GPURT_HELD> epilogue({block.results, problem.out, windows, consumer.warpgroup, kept});
#else
    using Sink = Select<Activation::kGated, GateSink, PlainSink>;
    Epilogue<Sink, kRows, GPURT_HELD> epilogue({block.results, problem.out, windows, consumer.warpgroup});
#endif
    Accumulator acc = {};
    block.for_each_tile([&](Tile tile) GPURT_INLINED {
      WeightColumns columns = input_columns(problem, tile);
      int input = columns.first + consumer.warpgroup * columns.gap;
      Biases biases(problem, tile.group, input);
#if GPURT_WIDENS
      multiply_widening(consumer, acc, problem, scales, tile, columns);
#else
      multiply<Lhs, kRhsMajor, Major::k>(consumer, acc, {problem.steps(), tile.rows}, [&] { epilogue.advance(); });
#endif
      OutputTile out_tile{0, tile.row, tile.rows, Activation::kGated ? first_column(tile) / 2 : input};
      epilogue.store(out_tile, acc, [&](float sum, int i) {
        if (Activation::kGated) return biases(sum, i);
        // It rounds first, as the separate passes do, so that a layer that keeps its inputs gives the same result.
        return Activation::of(convert<float>(convert<Out>(biases(sum, i))), 1).value;
      });
    });
    epilogue.drain();
  };
  block.run<216>(produce, help, consume);
}
