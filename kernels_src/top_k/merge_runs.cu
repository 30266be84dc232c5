// Merges pairs of sorted runs. A thread places one entry, by a binary search of the other run.
#include "top_k/runs.cuh"

using namespace gpurt;

constexpr int kThreads = 256;

extern "C" __global__ void __launch_bounds__(kThreads) merge_runs(Rows<Bits> x, Result result, Runs runs) {
  u32 row = blockIdx.x / runs.blocks, kept = smaller(runs.length, runs.k);
  u32 task = blockIdx.x % runs.blocks * kThreads + threadIdx.x, rank = task % kept;
  if (task / kept > (runs.count - 1) / runs.length) return;
  u32 first = task / kept * runs.length, other = first ^ runs.length;
  if (first + rank >= runs.count) return;

  const Entry* entries = runs.from + u64(row) * runs.count;
  Entry mine = entries[first + rank];
  u32 low = 0, high = other < runs.count ? smaller(kept, runs.count - other) : 0;
  while (low < high) {
    u32 middle = (low + high) / 2;
    if (entries[other + middle].precedes(mine)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  if (rank + low < runs.k) runs.write(x, result, row, smaller(first, other) + rank + low, mine);
}
