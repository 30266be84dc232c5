// The only full pass over long rows. A few lanes find the greatest key in each group of adjacent elements.
#include "top_k/rows.cuh"

using namespace gpurt;

constexpr int kThreads = 256, kInFlight = 4;
constexpr int kRun = clamp(kPerChunk<Bits>, 4, 8);  // longer runs of bytes would spill

extern "C" __global__ void __launch_bounds__(kThreads)
    maxima(Rows<Bits> x, Order order, Key* out, u32 out_stride, u32 rows, u32 groups, u32 log2_lanes) {
  u32 lanes = 1 << log2_lanes, lane = threadIdx.x & (lanes - 1);
  u32 task = smaller(blockIdx.x * (kThreads >> log2_lanes) + (threadIdx.x >> log2_lanes), rows * groups - 1);
  u32 row = task / groups, group = task % groups;

  u32 starts[kInFlight];
  Vector<Bits, kRun> runs[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) starts[i] = ((group * kInFlight + i) * lanes + lane) * kRun;
  x.read(row, starts, runs);

  Key greatest = 0;
#pragma unroll
  for (int i = 0; i < kInFlight * kRun; ++i) greatest = larger(greatest, order(runs[i / kRun].items[i % kRun]));
#pragma unroll 1
  for (u32 distance = 1; distance < lanes; distance *= 2) greatest = larger(greatest, partner_key(greatest, distance));
  if (lane == 0) out[row * out_stride + group] = greatest;
}
