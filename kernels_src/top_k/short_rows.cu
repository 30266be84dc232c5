// Top-k for short rows and a small k. A few lanes hold a row in registers, each with kHeld adjacent elements. Sorting
// networks on the keys alone find the k-th key. Only the k selected elements are then ranked with their indices.
#include "top_k/networks.cuh"
#include "top_k/rows.cuh"

using namespace gpurt;

constexpr int kThreads = 128, kRun = 4, kHeld = GPURT_HELD;
constexpr int kKept = GPURT_KEPT;  // at least k

GPURT_INLINE void read_keys(Rows<Bits> x, Order order, u32 row, u32 first, Key (&keys)[kHeld]) {
  u32 starts[kHeld / kRun];
  Vector<Bits, kRun> runs[kHeld / kRun];
#pragma unroll
  for (int i = 0; i < kHeld / kRun; ++i) starts[i] = first + i * kRun;
  x.read(row, starts, runs);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) keys[i] = order(runs[i / kRun].items[i % kRun]);
  if (first + kHeld <= x.length) return;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) keys[i] = first + i < x.length ? keys[i] : 0;  // padding loses a tie by its index
}

GPURT_INLINE Key kth_key(const Key (&keys)[kHeld], u32 lanes, u32 k) {
  Key best[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) best[i] = keys[i];
#pragma unroll
  for (int i = 0; i < kHeld; i += kKept) {
    sort_keys<kKept>(best + i);
    if (i) keep_best<kKept>(best, best + i);
  }
#pragma unroll 1
  for (u32 distance = 1; distance < lanes; distance *= 2) {
    Key others[kKept];
#pragma unroll
    for (int i = 0; i < kKept; ++i) others[i] = partner_key(best[i], distance);
    keep_best<kKept>(best, others);
  }
  Key kth = best[0];
#pragma unroll
  for (int i = 1; i < kKept; ++i) kth = smaller(kth, i < k ? best[i] : kTopKey);
  return kth;
}

// Lists the indices of the keys above `kth`, and then of the earliest keys that equal it, k in all.
GPURT_INLINE void list_winners(const Key (&keys)[kHeld], Key kth, u32 lanes, u32 lane, u32 k, Entry* winners) {
  u32 above = 0, equal = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (keys[i] > kth) above |= 1u << i;
    if (keys[i] == kth) equal |= 1u << i;
  }
  u32 mine = __popc(above) | __popc(equal) << 16, before = 0, all = mine;  // two counts in one word
#pragma unroll 1
  for (u32 distance = 1; distance < lanes; distance *= 2) {
    u32 theirs = shuffle(all, lane_index() ^ distance);
    before += lane & distance ? theirs : 0;
    all += theirs;
  }
  auto list = [&](u32 held, u32 place) {
#pragma unroll 1
    for (; held && place < k; held &= held - 1) winners[place++].index = lane * kHeld + __ffs(held) - 1;
  };
  list(above, before & 0xffff);
  list(equal, (all & 0xffff) + (before >> 16));
}

extern "C" __global__ void __launch_bounds__(kThreads)
    short_rows(Rows<Bits> x, Order order, Result result, u32 rows, u32 k, u32 log2_lanes) {
  u32 lanes = 1 << log2_lanes, lane = threadIdx.x & (lanes - 1), slot = threadIdx.x >> log2_lanes;
  u32 wanted_row = blockIdx.x * (kThreads >> log2_lanes) + slot, row = smaller(wanted_row, rows - 1);
  Entry* winners = &shared_memory<Entry>() + slot * (k | 1);  // an odd stride avoids bank conflicts

  Key keys[kHeld];
  read_keys(x, order, row, lane * kHeld, keys);
  list_winners(keys, kth_key(keys, lanes, k), lanes, lane, k, winners);
  __syncthreads();
#pragma unroll 1
  for (u32 i = lane; i < k; i += lanes) winners[i].key = order(x[row][winners[i].index]);
  __syncthreads();
  if (wanted_row >= rows) return;
#pragma unroll 1
  for (u32 i = lane; i < k; i += lanes) {
    Entry mine = winners[i];
    Bits value = x[row][mine.index];
    u32 rank = 0;
#pragma unroll
    for (int other = 0; other < kKept; ++other) {
      if (other < k) rank += winners[other].precedes(mine);
    }
    result.write(row, rank, value, mine.index);
  }
}
