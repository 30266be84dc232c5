// The first product of a layer's backward pass on Hopper. It gathers the result's gradient and multiplies it by w_down
// transposed. Its epilogue goes on through the activation, and sums each warpgroup's part of the router's gradient.
#include "gpurt/vendor/addresses.cuh"
#include "moe/differentiate.cuh"
#include "moe/gather.cuh"

using Subtiles = ResultSubtile[kConsumers][2];
using Shared = Block<Pipeline<Stage, kStages, kCluster, kHelperThreads>, Tile, Subtiles>;
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

template <class T>
GPURT_INLINE auto& chunk_at(Matrix<T> matrix, int row, int column) {
  using Words = Select<is_same<T, Out>, Chunk<u32>, const Chunk<u32>>;
  return *reinterpret_cast<Words*>(matrix.data + row * matrix.row_stride + column);
}

struct GradientSink {
  using Subtile = ResultSubtile;
  static constexpr int kAcross = kWgmmaM / kPerChunk<Out>, kDown = kWarpgroupThreads / kAcross;
  static constexpr int kEach = Subtile::kRows / kDown;

  Subtiles& subtiles;
  const SlotRows<Out>& rows;  // They are whole, aligned chunks.
  int width, warpgroup, next = 0;

  static GPURT_INLINE int own_row(int i) { return threadIdx.x % kWarpgroupThreads / kAcross + i * kDown; }
  static GPURT_INLINE int own_column() { return threadIdx.x % kAcross * kPerChunk<Out>; }

  // Fetches a tile's pre-activations into L2 while its product runs.
  GPURT_INLINE void prefetch(OutputTile out_tile) const {
    if (out_tile.column >= width) return;
    Activation::Columns<Out> where(out_tile.column, width);
    int second = Activation::kInterleaved ? smaller(where.first + kWgmmaM, 2 * width - 1) : where.second;
    for (int row = threadIdx.x % kWarpgroupThreads; row < out_tile.rows; row += kWarpgroupThreads) {
      prefetch_to_l2(&rows.inputs.at(out_tile.row + row, where.first));
      if (Activation::kGated) prefetch_to_l2(&rows.inputs.at(out_tile.row + row, second));
    }
  }

  // One barrier is enough with two buffers: a thread that reaches the next barrier has finished reading this one.
  template <class Word>
  GPURT_INLINE void send(OutputTile out_tile, Word word) {
    if (out_tile.column >= width) return;
    Subtile& subtile = subtiles[warpgroup][next];
    subtile.write(word);
    next ^= 1;
    int column = out_tile.column + own_column();
    Activation::Columns<Out> where(smaller(column, width - kPerChunk<Out>), width);
    Chunk<u32> inputs[kEach][2] = {};
    float slot_weights[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      int slot = out_tile.row + smaller(own_row(i), out_tile.rows - 1);
      inputs[i][0] = chunk_at(rows.inputs, slot, where.first), slot_weights[i] = rows.weights.at(slot, 0);
      if (Activation::kGated) inputs[i][1] = chunk_at(rows.inputs, slot, where.second);
    }
    sync_warpgroup(warpgroup);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (i * kDown >= out_tile.rows) break;
      Chunk<Out> d_hidden = subtile.chunk_at(own_row(i), own_column());
      Activation::Inputs<Out> values(bit_cast<Chunk<Out>>(inputs[i][0]), bit_cast<Chunk<Out>>(inputs[i][1]));
      ChunkGradients<Out> found(values, slot_weights[i], [&](int j) { return convert<float>(d_hidden.items[j]); });
      float sum = column < width ? found.d_weight : 0;
      for (int distance = 1; distance < kAcross; distance *= 2) sum += shuffle(sum, lane_index() ^ distance);
      if (int slot = out_tile.row + own_row(i); own_row(i) < out_tile.rows && column < width) {
        chunk_at(rows.hidden, slot, column) = bit_cast<Chunk<u32>>(found.hidden);
        chunk_at(rows.d_inputs, slot, where.first) = bit_cast<Chunk<u32>>(found.d_first);
        if (Activation::kGated) chunk_at(rows.d_inputs, slot, where.second) = bit_cast<Chunk<u32>>(found.d_second);
        if (own_column() == 0) rows.sums.at(slot, column / kWgmmaM) = sum;
      }
    }
    __syncwarp();
  }
};

GPURT_PERSISTENT(kCluster)
ragged_dot(const __grid_constant__ Tokens tokens, const __grid_constant__ TensorMap rhs,
           const __grid_constant__ TensorMap unused, const __grid_constant__ Problem problem,
           const __grid_constant__ SlotRows<Out> rows) {
  Shared& block = shared_memory<Shared>();
  if (threadIdx.x == 0) prefetch(rhs);

  auto help = [&] {
    block.help(problem.steps(), [&](Tile tile) { return TokenCopier(problem, tokens, tile, NoCopier()); });
  };
  auto consume = [&](auto consumer) GPURT_INLINED {
    GradientSink sink{block.results, rows, problem.n, consumer.warpgroup};
    Epilogue<GradientSink, kRows, 0> epilogue(sink);
    Accumulator acc = {};
    block.for_each_tile([&](Tile tile) GPURT_INLINED {
      OutputTile out_tile{0, tile.row, tile.rows, first_column(tile) + consumer.warpgroup * kWgmmaM};
      sink.prefetch(out_tile);
      multiply<Lhs, kRhsMajor, Major::k>(consumer, acc, {problem.steps(), tile.rows}, [] {});
      epilogue.store(out_tile, acc, [](float sum, int) { return sum; });
    });
  };
  block.run<216>([&] { load_weights(block, problem, rhs, WeightColumns::of); }, help, consume);
}
