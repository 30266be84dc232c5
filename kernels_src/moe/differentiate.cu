// The backward pass through the activation and the routing weights. A warp takes one (token, choice) pair.
#include "moe/activation.cuh"
#include "moe/routing.cuh"
#include "moe/rows.cuh"

using namespace gpurt;
using T = GPURT_TYPE;
using Wide = GPURT_WIDE;
using Weight = GPURT_WEIGHT;
using Activation = ExpertActivation<Expert::GPURT_ACTIVATION>;

// Each of these matrices has a row for each slot.
struct Rows {
  Matrix<const T> inputs;       // the pre-activations
  Matrix<T> d_inputs;           // receives their gradient, and may be the same memory
  Matrix<const Wide> d_hidden;  // the gradient of the activations before weighting
  Matrix<T> hidden;             // receives the weighted activations, and may be the same memory
  Matrix<T> weights;            // receives the slot's routing weight
};

// Returns this lane's part of the routing weight's gradient.
GPURT_INLINE float differentiate_row(const Rows& rows, int slot, int width, float weight) {
  float sum = 0;
  for (int column = lane_index() * kPerChunk<T>; column < width; column += kWarpSize * kPerChunk<T>) {
    Activation::Columns<T> where(column, width);
    auto inputs = where.load(rows.inputs, slot);
    constexpr int kParts = sizeof(Wide) / sizeof(T), kPart = kPerChunk<Wide>;
    Chunk<Wide> incoming[kParts];
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      incoming[i] = load_chunk(rows.d_hidden, slot, column + i * kPart, width - column - i * kPart);
    }
    float weighted[kPerChunk<T>], slopes[2 * kPerChunk<T>];
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) {
      Activated at = inputs.at(i);
      float gradient = convert<float>(incoming[i / kPart].items[i % kPart]);
      sum += gradient * at.value;
      weighted[i] = weight * at.value;
      slopes[inputs.gate(i)] = weight * gradient * at.by_gate, slopes[inputs.up(i)] = weight * gradient * at.by_up;
    }
    store_chunk(rows.hidden, slot, column, make_chunk<T>([&](int i) { return weighted[i]; }), width - column);
    store_chunk(rows.d_inputs, slot, where.first, make_chunk<T>([&](int i) { return slopes[i]; }), where.first_count);
    store_chunk(rows.d_inputs, slot, where.second, make_chunk<T>([&](int i) { return slopes[kPerChunk<T> + i]; }),
                where.second_count);
  }
  return sum;
}

// `bias` is that of the second product, and may be null.
GPURT_ROW_KERNEL differentiate(Matrix<Weight> d_weights, Rows rows, Choices choices, const int* slots,
                               Matrix<const Weight> weights, Matrix<const T> d_out, Matrix<const GPURT_BIAS> bias,
                               int width, int columns) {
  constexpr int kWarps = kRowThreads / kWarpSize;
  for (u32 pair = blockIdx.x * kWarps + warp_index(); pair < choices.pairs; pair += gridDim.x * kWarps) {
    u32 token = pair / choices.per_token, choice = pair % choices.per_token, expert = choices.expert(pair);
    float sum = 0;
    if (int slot = slots[pair]; slot >= 0) {
      float weight = convert<float>(weights.at(token, choice));
      if (lane_index() == 0) rows.weights.at(slot, 0) = convert<T>(weight);
      sum = differentiate_row(rows, slot, width, weight);
      for (int column = lane_index(); bias.data && column < columns; column += kWarpSize) {
        sum += convert<float>(d_out.at(token, column)) * convert<float>(bias.at(expert, column));
      }
    }
    for (int distance = 1; distance < kWarpSize; distance *= 2) sum += shuffle(sum, lane_index() ^ distance);
    if (lane_index() == 0) d_weights.at(token, choice) = convert<Weight>(sum);
  }
}
