// A layer's first product on Hopper: a ragged dot that gathers its tokens and applies the activation.
// TMA cannot gather, so the helper warps copy the tokens, and each block copies its own.
#include "moe/activation.cuh"
#include "ragged_dot/hopper.cuh"

using Activation = ExpertActivation<Expert::GPURT_ACTIVATION>;
using GatherPipeline = Pipeline<Stage, kStages, kCluster, kHelperThreads>;
using PlainSink = OutputSink<ResultSubtile, View::windows>;
using Shared = Block<GatherPipeline, Tile, PlainSink::Subtiles>;
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

constexpr bool kInHalves = Activation::kGated && !Activation::kInterleaved;

// With kInHalves, one warpgroup computes a tile's gate columns, and the other its up columns.
GPURT_INLINE int first_input(Tile tile) { return first_column(tile) / (kInHalves ? 2 : 1); }
GPURT_INLINE int input_gap(const Problem& problem) { return kInHalves ? problem.n / 2 : kWgmmaM; }

// The sink of a gated activation. Both warpgroups write their subtiles, and then share the work of gating them.
struct GateSink {
  using Subtile = ResultSubtile;

  PlainSink::Subtiles& subtiles;
  const Output<Out>& output;
  const TensorMap& unused;
  int warpgroup, next = 0;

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
      Chunk<Out> results = Activation::Inputs<Out>(chunk(where.first), chunk(where.second)).results();
      if (out_tile.column + column < output.columns) {  // the output's rows are whole chunks
        Matrix<Out> to = output.matrices.first;
        *reinterpret_cast<Chunk<Out>*>(to.data + (out_tile.row + row) * to.row_stride + out_tile.column + column) =
            results;
      }
    }
    next ^= 1;
    __syncwarp();
  }

  GPURT_INLINE void drain() {}
};

struct Tokens {
  const Chunk<Lhs>* x;
  const int* of_slot;
  u64 row_chunks;  // from one row of x to the next
};

// Eight threads copy a row of a stage. Rows past the tile's end repeat its last.
GPURT_INLINE void gather_tokens(Shared& block, const Problem& problem, const Tokens& tokens) {
  constexpr int kRowStep = kHelperThreads / 8, kEach = ceil_div(kRows, kRowStep);
  GatherPipeline::Producer producer{block.pipeline};
  u32 first_row = helper_thread() / 8, chunk = threadIdx.x % 8;
  u32 offsets[2];  // into a box; the swizzle repeats after every two row steps
  for (int i = 0; i < 2; ++i) offsets[i] = opaque(Box<kRows>::offset(first_row + i * kRowStep, chunk));

  block.for_each_tile([&](Tile tile) GPURT_INLINED {
    u32 starts[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      starts[i] = opaque(tokens.of_slot[tile.row + smaller<u32>(first_row + i * kRowStep, tile.rows - 1)] *
                         u32(tokens.row_chunks));
    }
#pragma unroll 1
    for (int step = 0; step < problem.steps(); ++step) {
      u64 x = opaque(u64(tokens.x + step * 8 + chunk));
      u32 bytes = opaque((step * 8 + chunk) * kPerChunk<Lhs> < problem.k ? kChunkBytes : 0u);
      producer.fill([&](auto& stage, Barrier& full) {
        u32 box = shared_address(&stage.b);
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          if (i % 6 == 2 && i * kRowStep >= tile.rows) break;
          if ((i + 1) * kRowStep > kRows && first_row + i * kRowStep >= kRows) break;
          u32 to = box + offsets[i % 2] + i / 2 * 2 * kRowStep * kSwizzleBytes;
          asm volatile("{ .reg .b64 from; .reg .pred absent; mad.wide.u32 from, %2, 16, %1;"
                       " setp.eq.u32 absent, %3, 0;\n"
                       "cp.async.cg.shared.global.L2::256B [%0], [from], 16, absent; }"
                       :: "r"(to), "l"(x), "r"(starts[i]), "r"(bytes) : "memory");
        }
        full.arrive_after_copies();
      });
    }
  });
}

GPURT_PERSISTENT(kCluster)
ragged_dot(const __grid_constant__ Tokens tokens, const __grid_constant__ TensorMap rhs,
           const __grid_constant__ TensorMap windows, const __grid_constant__ Problem problem) {
  Shared& block = shared_memory<Shared>();
  if (threadIdx.x == 0) prefetch(rhs);

  auto produce = [&] {
    block.produce(problem.schedule(), *problem.tile_counter, [&](Tile tile) {
      return WeightLoader{problem, rhs, tile.group, first_input(tile), input_gap(problem)};
    });
  };
  auto consume = [&](auto consumer) GPURT_INLINED {
    using Sink = Select<Activation::kGated, GateSink, PlainSink>;
    Epilogue<Sink, kRows, GPURT_HELD> epilogue({block.results, problem.out, windows, consumer.warpgroup});
    Accumulator acc = {};
    block.for_each_tile([&](Tile tile) GPURT_INLINED {
      int input = first_input(tile) + consumer.warpgroup * input_gap(problem);
      Biases biases(problem, tile.group, input);
      multiply<Lhs, kRhsMajor, Major::k>(consumer, acc, {problem.steps(), tile.rows}, [&] { epilogue.advance(); });
      OutputTile out_tile{0, tile.row, tile.rows, Activation::kGated ? first_column(tile) / 2 : input};
      epilogue.store(out_tile, acc, [&](float sum, int i) {
        return Activation::kGated ? biases(sum, i) : Activation::of(biases(sum, i), 1).value;
      });
    });
    epilogue.drain();
  };
  block.run<216>(produce, [&] { gather_tokens(block, problem, tokens); }, consume);
}
