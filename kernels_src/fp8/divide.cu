// out = x / scale, saturated.
#include "fp8/scaling.cuh"

using namespace gpurt;

GPURT_ELEMENTWISE divide(Shape shape, Strided<GPURT_FP8> out, Strided<const GPURT_WIDE> x, Strided<const float> scale) {
  for_each_run(shape, [&](ThreadRun run) {
    auto scales = run.load(scale);
    auto codes = quantize<GPURT_FP8>(run.load(x), [&](float value, int i) { return value / scales.items[i]; });
    run.store(out, [&](int i) { return codes.items[i]; });
  });
}
