// Weighs the results of forward.cu's splits by their share of each softmax. A thread takes one feature of one query.
#include "attention/problem.cuh"

constexpr int kThreads = 128;

// `stats` may be null.
extern "C" __global__ void __launch_bounds__(kThreads)
combine(Heads<GPURT_TYPE> out, Heads<float> stats, Heads<const float> shares, Heads<const float> share_stats,
        Divisor features, Divisor queries, Divisor heads, u32 count, int splits) {
  u32 batch = blockIdx.x * kThreads + threadIdx.x;
  if (batch >= count) return;
  int feature = features.divide(batch), position = queries.divide(batch), head = heads.divide(batch);
  auto stat = [&](int split) { return share_stats.row(batch * splits + split, head, position); };

  float largest = -infinity(), sum = 0, total = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) largest = greatest(largest, stat(split)[0]);
  if (largest == -infinity()) largest = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    float weight = two_to_the((stat(split)[0] - largest) * kLog2E) * stat(split)[1];
    sum += weight, total += weight * shares.row(batch * splits + split, head, position)[feature];
  }
  out.row(batch, head, position)[feature * out.strides[3]] = convert<GPURT_TYPE>(sum == 0 ? 0 : total / sum);
  if (stats.data && feature == 0) *stats.row(batch, head, position) = largest + logarithm(sum);
}
