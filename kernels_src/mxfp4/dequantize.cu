// Multiplies MXFP4's codes by their scales. An element of `out` is the two values of one byte.
#include "gpurt/elementwise.cuh"

using namespace gpurt;

using To = GPURT_TO;
using Product = Select<is_same<To, double>, double, float>;

GPURT_ELEMENTWISE dequantize(Shape shape, Strided<Vector<To, 2>> out, Strided<const e2m1x2> codes,
                             Strided<const e8m0fnu> scales) {
  for_each_run(shape, [&](ThreadRun run) {
    auto pairs = run.load(codes);
    auto factors = run.load(scales);
    run.store(out, [&](int i) {
      Product scale = factors.items[i].widen();
      return Vector<To, 2>{convert<To>(pairs.items[i].widen(0) * scale), convert<To>(pairs.items[i].widen(1) * scale)};
    });
  });
}
