// Ranks each batch of pairs, when there are several.
#include "moe/routing.cuh"

using namespace gpurt;

extern "C" __global__ void __launch_bounds__(kBatch) rank(Choices choices, ExpertCounts counts, int* slots) {
  rank_batch(choices, counts, slots);
}
