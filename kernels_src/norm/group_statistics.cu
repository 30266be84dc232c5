// Merges the `count` partial moments of each group into its mean and its reciprocal standard deviation.
#include "gpurt/vendor/fast_math.cuh"
#include "norm/partials.cuh"

using namespace gpurt;

constexpr int kThreads = GPURT_THREADS;

extern "C" __global__ void __launch_bounds__(kThreads)
group_statistics(Statistics* statistics, const Moments* partials, i64 groups, i64 count, float eps) {
  for (i64 group = blockIdx.x; group < groups; group += gridDim.x) {
    Moments total = add_columns<kThreads>(partials + group * count, count, 1, 1);
    if (threadIdx.x == 0) statistics[group] = {total.mean, fast_rsqrt(larger(total.squares / total.count, 0.0f) + eps)};
  }
}
