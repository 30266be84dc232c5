// Reduces split-K partials: out = the sum of `count` evenly spaced partials, in order, plus an addend that may be null.
#include "gpurt/elementwise.cuh"

using namespace gpurt;

GPURT_ELEMENTWISE reduce_partials(Shape shape, Strided<GPURT_OUT> out, Strided<const float> first,
                                  Strided<const float> second, Strided<const GPURT_ADDEND> addend, int count) {
  for_each_run(shape, [&](ThreadRun run) {
    Vector<float, kRun> total = {};
    Strided<const float> partial = first;
#pragma unroll 4
    for (int i = 0; i < count; ++i, partial.data += second.data - first.data) {
      auto values = run.load(partial);
#pragma unroll
      for (int j = 0; j < kRun; ++j) total.items[j] += values.items[j];
    }
    auto added = addend.data ? run.load(addend) : Vector<GPURT_ADDEND, kRun>{};
    run.store(out, [&](int j) { return convert<GPURT_OUT>(total.items[j] + convert<float>(added.items[j])); });
  });
}
