// The unfused matmul epilogue, for whatever the engine could not fuse:
// out = activation(alpha * a_scale * b_scale * acc + beta * c + bias). Absent operands are null.
#include "gpurt/activations.cuh"
#include "gpurt/elementwise.cuh"

using namespace gpurt;

using Sum = GPURT_SUM;

namespace gpurt {
template <class T>
GPURT_INLINE Complex<T> operator+(Complex<T> a, Complex<T> b) { return {a.real + b.real, a.imag + b.imag}; }
template <class T>
GPURT_INLINE Complex<T> operator*(Complex<T> a, Complex<T> b) {
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}
}  // namespace gpurt

GPURT_ELEMENTWISE epilogue(Shape shape, Strided<GPURT_OUT> out, Strided<const Sum> acc, Strided<const float> a_scale,
                           Strided<const float> b_scale, Strided<const GPURT_ADDEND> c, Strided<const GPURT_BIAS> bias,
                           Vector<Sum, 2> alpha_beta) {
  for_each_run(shape, [&](ThreadRun run) {
    auto values = run.load(acc);
    auto combine = [&](auto array, auto with) {
      if (!array.data) return;
      auto others = run.load(array);
#pragma unroll
      for (int i = 0; i < kRun; ++i) values.items[i] = with(values.items[i], convert<Sum>(others.items[i]));
    };
    combine(a_scale, [](Sum value, Sum scale) { return value * scale; });
    combine(b_scale, [](Sum value, Sum scale) { return value * scale; });
#pragma unroll
    for (Sum& value : values.items) value = value * alpha_beta.items[0];
    combine(c, [&](Sum value, Sum addend) { return value + alpha_beta.items[1] * addend; });
    combine(bias, [](Sum value, Sum addend) { return value + addend; });
    run.store(out, [&](int i) { return convert<GPURT_OUT>(activate<Activation::GPURT_ACTIVATION>(values.items[i])); });
  });
}
