// Converts amax values to scales, in place.
#include "fp8/scaling.cuh"

using namespace gpurt;

GPURT_ELEMENTWISE to_scales(Shape shape, Strided<float> scales, Strided<const u32> amax) {
  for_each_run(shape, [&](ThreadRun run) {
    auto magnitudes = run.load(amax);
    run.store(scales, [&](int i) { return scale_for<GPURT_FP8>(magnitudes.items[i]); });
  });
}
