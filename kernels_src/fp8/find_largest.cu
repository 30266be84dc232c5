// Raises each of `largest`, which broadcasts against x, to the greatest magnitude that it covers.
#include "gpurt/elementwise.cuh"

using namespace gpurt;

// Most candidates lose, and a load is far cheaper than an atomic.
GPURT_INLINE void raise_to(u32* largest, u32 magnitude) {
  if (magnitude > *largest) atomicMax(largest, magnitude);
}

GPURT_ELEMENTWISE find_largest(Shape shape, Strided<const GPURT_WIDE> x, Strided<u32> largest) {
  u32 *mine = largest.data, best = 0;
  for_each_run(shape, [&](ThreadRun run) {
    auto values = run.load(x);
    u32* word = run.address(largest, 0);
#pragma unroll
    for (int i = 0; i < kRun; ++i, word += ThreadRun::kSpacing * largest.strides[0]) {
      if ((i == 0 || largest.strides[0]) && run.has(i) && word != mine) {
        raise_to(mine, best);
        mine = word, best = 0;
      }
      best = larger(best, magnitude_bits(convert<float>(values.items[i])));
    }
  });
  // With one scale for the whole tensor, every thread ends on the same word.
  u32 low = u32(mine - largest.data), high = u32(u64(mine - largest.data) >> 32);
  bool agreed = first_lane((low ^ shuffle(low, 0)) | (high ^ shuffle(high, 0))) < 0;
  if (agreed) best = largest_of_lanes<kWarpSize>(best);
  if (!agreed || lane_index() == 0) raise_to(mine, best);
}
