// The gradient of each routing weight: its slot's partial sums, and the second product's bias times the result's
// gradient. A warp takes one (token, choice) pair if there is a bias, and otherwise a thread does.
#include "moe/choices.cuh"
#include "moe/rows.cuh"

using namespace gpurt;

constexpr int kLanes = GPURT_HAS_BIAS ? kWarpSize : 1, kPairs = kRowThreads / kLanes;  // in a block

GPURT_ROW_KERNEL router_gradient(Matrix<GPURT_WEIGHT> d_weights, Matrix<const float> sums, Choices choices,
                                 const int* slots, Matrix<const GPURT_TYPE> d_out, Matrix<const GPURT_BIAS> bias,
                                 int parts, int columns) {
  int lane = threadIdx.x % kLanes;
  for (u32 pair = blockIdx.x * kPairs + threadIdx.x / kLanes; pair < choices.pairs; pair += gridDim.x * kPairs) {
    u32 token = pair / choices.per_token, expert = choices.expert(pair);
    float sum = 0;
    if (int slot = slots[pair]; slot >= 0) {
      for (int part = lane; part < parts; part += kLanes) sum += sums.at(slot, part);
      for (int column = lane; GPURT_HAS_BIAS && column < columns; column += kLanes) {
        sum += convert<float>(d_out.at(token, column)) * convert<float>(bias.at(expert, column));
      }
    }
    for (int distance = 1; distance < kLanes; distance *= 2) sum += shuffle(sum, lane ^ distance);
    if (lane == 0) d_weights.at(token, pair % choices.per_token) = convert<GPURT_WEIGHT>(sum);
  }
}
