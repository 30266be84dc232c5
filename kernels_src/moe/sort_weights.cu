// Copies each pair's routing weight to its slot's row.
#include "moe/rows.cuh"

using namespace gpurt;

GPURT_ROW_KERNEL sort_weights(Matrix<GPURT_TYPE> out, Matrix<const GPURT_WEIGHT> weights, const int* slots, u32 pairs,
                              u32 choices) {
  for (u32 pair = blockIdx.x * kRowThreads + threadIdx.x; pair < pairs; pair += gridDim.x * kRowThreads) {
    if (int slot = slots[pair]; slot >= 0) {
      out.at(slot, 0) = convert<GPURT_TYPE>(weights.at(pair / choices, pair % choices));
    }
  }
}
