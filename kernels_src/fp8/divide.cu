// out = x / scale, saturated.
#include "fp8/scaling.cuh"

using namespace gpurt;

GPURT_ELEMENTWISE divide(Shape shape, Strided<GPURT_FP8> out, Strided<const GPURT_WIDE> x, Strided<const float> scale) {
  for_each_run(shape, [&](ThreadRun run) {
    auto scales = run.load(scale);
    auto values = run.load(x);
    auto codes = scale.strides[0]
                     ? quantize<GPURT_FP8>(values, [&](float value, int i) { return value / scales.items[i]; })
                     : SharedScale(scales.items[0]).quantized<GPURT_FP8, false>(values);
    run.store(out, [&](int i) { return codes.items[i]; });
  });
}
