// One block finds a row's first k elements, and sorts them if they fit in shared memory.
//
// Given each group's maximum, it reads little of the row: the k groups with the greatest maxima hold k elements that
// precede every element of any later group. That holds for any data, since ties between groups are also broken by
// index.
#include "top_k/block_sort.cuh"
#include "top_k/candidates.cuh"
#include "top_k/cutoff.cuh"

using namespace gpurt;

// Shared memory holds the histogram, `capacity` entries and `group_capacity` groups. With a large k, those two lists
// are in `spilled` and `spilled_groups` instead, `capacity` is k, and other kernels sort.
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1)
    select_first(Rows<Bits> x, Order order, Result result, Rows<Key> maxima, Entry* spilled, u32* spilled_groups, u32 k,
                 u32 capacity, u32 group_capacity, u32 group_bits) {
  u32 row = blockIdx.x;
  Bins* histogram = &shared_memory<Bins>();
  Entry* on_chip = reinterpret_cast<Entry*>(histogram + blockDim.x);
  Entry* entries = spilled ? spilled + u64(row) * capacity : on_chip;
  u32* groups = spilled ? spilled_groups + u64(row) * group_capacity : reinterpret_cast<u32*>(on_chip + capacity);

  Candidates<Bits, Order> elements = {x, order, row, x.length};
  Entry cutoff = {};
  if (maxima.data) {
    Candidates<Key, AlreadyKeys> all = {maxima, {}, row, maxima.length};
    cutoff = find_cutoff(all, k, group_capacity, histogram);
    u32 chosen = collect(all, cutoff, group_capacity, [&](u32 place, Entry group) { groups[place] = group.index; });
    elements = {x, order, row, chosen << group_bits, groups, group_bits};
    cutoff.index = cutoff.index << group_bits | ((1 << group_bits) - 1);
  }

  // The groups' cutoff usually lets few enough elements through.
  u32 count = capacity + 1;
#pragma unroll 1
  for (bool has_cutoff = maxima.data; count > capacity; has_cutoff = false) {
    if (!has_cutoff) cutoff = find_cutoff(elements, k, smaller(capacity, k + k / 4 + 16), histogram);
    count = collect(elements, cutoff, capacity, [&](u32 place, Entry entry) { entries[place] = entry; });
  }
  if (spilled) return;
  emit_sorted(on_chip, count, k, [&](u32 rank, Entry entry) {
    result.write(row, rank, x[row][entry.index], entry.index);
  });
}
