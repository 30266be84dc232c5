// out = activation(acc + bias + residual), for sums that a library has made. The addends may be null, and out may be
// acc or the residual.
#include "gpurt/activations.cuh"
#include "gpurt/elementwise.cuh"

using namespace gpurt;

GPURT_ELEMENTWISE epilogue(Shape shape, Strided<GPURT_OUT> out, Strided<const GPURT_IN> acc,
                           Strided<const GPURT_BIAS> bias, Strided<const GPURT_RESIDUAL> residual) {
  for_each_run(shape, [&](ThreadRun run) {
    auto sums = run.load(acc);
    auto biases = bias.data ? run.load(bias) : Vector<GPURT_BIAS, kRun>{};
    auto residuals = residual.data ? run.load(residual) : Vector<GPURT_RESIDUAL, kRun>{};
    run.store(out, [&](int i) {
      float total = convert<float>(sums.items[i]) + convert<float>(biases.items[i]);
      return convert<GPURT_OUT>(activate<Activation::GPURT_ACTIVATION>(total + convert<float>(residuals.items[i])));
    });
  });
}
