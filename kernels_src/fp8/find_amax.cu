// Updates each element of `amax`, which broadcasts against x, with the largest magnitude among the elements it covers.
#include "gpurt/elementwise.cuh"

using namespace gpurt;

// Test first, since most values are below the current maximum and a load is far cheaper than an atomic.
GPURT_INLINE void raise_to(u32* amax, u32 magnitude) {
  if (magnitude > *amax) atomicMax(amax, magnitude);
}

GPURT_ELEMENTWISE find_amax(Shape shape, Strided<const GPURT_WIDE> x, Strided<u32> amax) {
  u32 *mine = amax.data, best = 0;
  for_each_run(shape, [&](ThreadRun run) {
    auto values = run.load(x);
    u32* word = run.address(amax, 0);
#pragma unroll
    for (int i = 0; i < kRun; ++i, word += ThreadRun::kSpacing * amax.strides[0]) {
      if ((i == 0 || amax.strides[0]) && run.has(i) && word != mine) {
        raise_to(mine, best);
        mine = word, best = 0;
      }
      best = larger(best, magnitude_bits(convert<float>(values.items[i])));
    }
  });
  // With one scale for the whole tensor, every thread ends on the same word.
  u32 low = u32(mine - amax.data), high = u32(u64(mine - amax.data) >> 32);
  bool agreed = first_lane((low ^ shuffle(low, 0)) | (high ^ shuffle(high, 0))) < 0;
  if (agreed) best = largest_of_lanes<kWarpSize>(best);
  if (!agreed || lane_index() == 0) raise_to(mine, best);
}
