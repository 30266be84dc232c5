// Finds the largest difference between two arrays, and the first's largest magnitude. NaN counts as the largest of all.
#include "gpurt/elementwise.cuh"

using namespace gpurt;

using T = GPURT_TYPE;

GPURT_ELEMENTWISE compare(Shape shape, Strided<const T> first, Strided<const T> second, Strided<u32> largest) {
  u32 difference = 0, value = 0;
  for_each_run(shape, [&](ThreadRun run) {
    auto x = run.load(first), y = run.load(second);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      double a = convert<double>(x.items[i]), b = convert<double>(y.items[i]);
      difference = larger(difference, magnitude_bits(a - b));
      value = larger(value, magnitude_bits(a));
    }
  });
  difference = largest_of_lanes<kWarpSize>(difference), value = largest_of_lanes<kWarpSize>(value);
  if (lane_index() == 0) atomicMax(largest.data, difference), atomicMax(largest.data + 1, value);
}
