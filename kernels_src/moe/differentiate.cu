// The backward pass through the activation. A warp takes one slot.
#include "moe/differentiate.cuh"
#include "moe/rows.cuh"

using namespace gpurt;
using T = GPURT_TYPE;
using Wide = GPURT_WIDE;
using Activation = ExpertActivation<Expert::GPURT_ACTIVATION>;

// `d_hidden` is the gradient of the activations before their weights, and may be the memory of `rows.hidden`.
GPURT_ROW_KERNEL differentiate(SlotRows<T> rows, Matrix<const Wide> d_hidden, const int* tokens, u32 slots, int width) {
  constexpr int kWarps = kRowThreads / kWarpSize, kParts = sizeof(Wide) / sizeof(T), kPart = kPerChunk<Wide>;
  for (u32 slot = blockIdx.x * kWarps + warp_index(); slot < slots && tokens[slot] >= 0; slot += gridDim.x * kWarps) {
    float sum = 0, weight = rows.weights.at(slot, 0);
    for (int column = lane_index() * kPerChunk<T>; column < width; column += kWarpSize * kPerChunk<T>) {
      Activation::Columns<T> where(column, width);
      auto inputs = where.load(rows.inputs, slot);
      Chunk<Wide> incoming[kParts];
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        incoming[i] = load_chunk(d_hidden, slot, column + i * kPart, width - column - i * kPart);
      }
      auto gradient = [&](int i) { return convert<float>(incoming[i / kPart].items[i % kPart]); };
      ChunkGradients<T> found(inputs, weight, gradient);
      sum += found.d_weight;
      store_chunk(rows.hidden, slot, column, found.hidden, width - column);
      store_chunk(rows.d_inputs, slot, where.first, found.d_first, where.first_count);
      store_chunk(rows.d_inputs, slot, where.second, found.d_second, where.second_count);
    }
    for (int distance = 1; distance < kWarpSize; distance *= 2) sum += shuffle(sum, lane_index() ^ distance);
    if (lane_index() == 0) rows.sums.at(slot, 0) = sum;
  }
}
