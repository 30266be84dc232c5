// Combines forward.cu's split-KV partials, each weighted by its part of the softmax's sum. A thread computes one
// feature of one query.
#include "attention/problem.cuh"

constexpr int kThreads = 128;

// `stats` may be null.
extern "C" __global__ void __launch_bounds__(kThreads)
combine(Heads<GPURT_TYPE> out, Heads<float> stats, Heads<const float> partials, Heads<const float> partial_stats,
        Divisor features, Divisor queries, Divisor heads, u32 count, int splits) {
  u32 batch = blockIdx.x * kThreads + threadIdx.x;
  if (batch >= count) return;
  int feature = features.divide(batch), position = queries.divide(batch), head = heads.divide(batch);
  auto stat = [&](int split) { return partial_stats.row(batch * splits + split, head, position); };

  float row_max = -infinity(), sum = 0, total = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) row_max = max_float(row_max, stat(split)[0]);
  if (row_max == -infinity()) row_max = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    float weight = fast_exp2((stat(split)[0] - row_max) * kLog2E) * stat(split)[1];
    sum += weight, total += weight * partials.row(batch * splits + split, head, position)[feature];
  }
  out.row(batch, head, position)[feature * out.strides[3]] = convert<GPURT_TYPE>(sum == 0 ? 0 : total / sum);
  if (stats.data && feature == 0) *stats.row(batch, head, position) = row_max + natural_log(sum);
}
