// Converts a boolean mask to an additive one.
#include "gpurt/elementwise.cuh"

using namespace gpurt;

GPURT_ELEMENTWISE to_bias(Shape shape, Strided<GPURT_TYPE> bias, Strided<const bool> mask) {
  for_each_run(shape, [&](ThreadRun run) {
    auto attends = run.load(mask);
    run.store(bias, [&](int i) { return convert<GPURT_TYPE>(attends.items[i] ? 0 : bit_cast<float>(0xff800000)); });
  });
}
