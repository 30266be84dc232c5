// The first step for a large k. Each block sorts one run of the selected entries or, without a selection, of the row.
#include "top_k/block_sort.cuh"
#include "top_k/runs.cuh"

using namespace gpurt;

extern "C" __global__ void __launch_bounds__(512) sort_runs(Rows<Bits> x, Order order, Result result, Runs runs) {
  u32 row = blockIdx.x / runs.blocks, first = blockIdx.x % runs.blocks * runs.length;
  u32 count = smaller(runs.length, runs.count - first);
  Entry* entries = &shared_memory<Entry>();
  for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
    entries[i] = runs.from ? runs.from[u64(row) * runs.count + first + i] : Entry{first + i, order(x[row][first + i])};
  }
  __syncthreads();
  emit_sorted(entries, count, runs.k, [&](u32 rank, Entry entry) { runs.write(x, result, row, first + rank, entry); });
}
