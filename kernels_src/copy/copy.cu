// Copies one strided array to another, converting as it goes.
#include "gpurt/elementwise.cuh"

using namespace gpurt;

GPURT_ELEMENTWISE copy(Shape shape, Strided<GPURT_TO> to, Strided<const GPURT_SOURCE> from) {
  for_each_run(shape, [&](ThreadRun run) {
    auto values = run.load(from);
    run.store(to, [&](int i) { return convert<GPURT_TO>(values.items[i]); });
  });
}
