// Fills an array with values spread evenly between two limits.
#include "gpurt/elementwise.cuh"

using namespace gpurt;

GPURT_ELEMENTWISE noise(Shape shape, Strided<GPURT_TYPE> out, float low, float high) {
  for_each_run(shape, [&](ThreadRun run) {
    run.store(out, [&](int i) {
      u64 hash = u64(run.address(out, i));
      for (int round = 0; round < 2; ++round) hash = (hash ^ hash >> 29) * 0xd6e8feb86659fd93ull;
      return convert<GPURT_TYPE>(low + (high - low) * 0x1p-24f * u32(hash >> 40));
    });
  });
}
