// out = x * scale * factor, or one part of that product when it is split into a rounded value and a remainder.
#include "gpurt/elementwise.cuh"

using namespace gpurt;

using To = GPURT_TO;
using Product = GPURT_PRODUCT;

// A value is `rounded` plus `remainder`. `finite` equals `rounded`, except that it is 0 where that is infinite or NaN.
enum class Part { rounded, finite, remainder };
constexpr Part kPart = Part::GPURT_PART;

GPURT_ELEMENTWISE rescale(Shape shape, Strided<To> out, Strided<const GPURT_SOURCE> x, Strided<const float> scale,
                          float factor) {
  for_each_run(shape, [&](ThreadRun run) {
    auto values = run.load(x);
    auto scales = GPURT_HAS_SCALE ? run.load(scale) : Vector<float, kRun>{};
    run.store(out, [&](int i) {
      Product value = convert<Product>(values.items[i]) * (GPURT_HAS_SCALE ? scales.items[i] : 1.0f) * factor;
      if (kPart == Part::rounded) return convert<To>(value);
      Product rounded = convert<Product>(convert<To>(value));
      return convert<To>(rounded - rounded != 0 ? 0 : kPart == Part::finite ? rounded : value - rounded);
    });
  });
}
