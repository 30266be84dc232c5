// The backward pass through the activation and the routing weights. A warp takes one (token, choice) pair.
//
// With GPURT_FINISHES, hopper_differentiate.cu has done the activation's part, and `d_hidden` holds its partial sums.
#include "moe/choices.cuh"
#include "moe/differentiate.cuh"
#include "moe/rows.cuh"

using namespace gpurt;
using T = GPURT_TYPE;
using Wide = GPURT_WIDE;
using Weight = GPURT_WEIGHT;
using Activation = ExpertActivation<Expert::GPURT_ACTIVATION>;

// Returns this lane's part of the routing weight's gradient. `d_hidden` may be the memory of `rows.hidden`.
GPURT_INLINE float differentiate_row(const ActivationRows<T>& rows, Matrix<const Wide> d_hidden, int slot, int width,
                                     float weight) {
  float sum = 0;
  for (int column = lane_index() * kPerChunk<T>; column < width; column += kWarpSize * kPerChunk<T>) {
    Activation::Columns<T> where(column, width);
    auto inputs = where.load(rows.inputs, slot);
    constexpr int kParts = sizeof(Wide) / sizeof(T), kPart = kPerChunk<Wide>;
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
  return sum;
}

// `bias` is that of the second product, and may be null.
GPURT_ROW_KERNEL differentiate(Matrix<Weight> d_weights, ActivationRows<T> rows, Matrix<const Wide> d_hidden,
                               Choices choices, const int* slots, Matrix<const Weight> weights, Matrix<const T> d_out,
                               Matrix<const GPURT_BIAS> bias, int width, int columns) {
  constexpr int kWarps = kRowThreads / kWarpSize;
  for (u32 pair = blockIdx.x * kWarps + warp_index(); pair < choices.pairs; pair += gridDim.x * kWarps) {
    u32 token = pair / choices.per_token, choice = pair % choices.per_token, expert = choices.expert(pair);
    float sum = 0;
    if (int slot = slots[pair]; slot >= 0) {
      if constexpr (GPURT_FINISHES) {
        for (int part = lane_index(); part < width; part += kWarpSize) sum += convert<float>(d_hidden.at(slot, part));
      } else {
        sum = differentiate_row(rows, d_hidden, slot, width, convert<float>(weights.at(token, choice)));
      }
      for (int column = lane_index(); bias.data && column < columns; column += kWarpSize) {
        sum += convert<float>(d_out.at(token, column)) * convert<float>(bias.at(expert, column));
      }
    }
    for (int distance = 1; distance < kWarpSize; distance *= 2) sum += shuffle(sum, lane_index() ^ distance);
    if (lane_index() == 0) d_weights.at(token, choice) = convert<Weight>(sum);
  }
}
