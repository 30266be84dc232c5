// One block finds a row's first k elements, and sorts them if they fit in shared memory.
//
// Given each group's maximum, it reads little of the row: k groups whose maxima come first hold k elements that precede
// all those of any later group. That is so for any data, since groups tie in the order of their indices too.
#include "top_k/block_sort.cuh"
#include "top_k/candidates.cuh"
#include "top_k/cutoff.cuh"

using namespace gpurt;

// Shared memory holds the histogram, `room` entries and `group_room` groups. With a large k those two lists are in
// `spilled` and `spilled_groups` instead, `room` is k, and other kernels sort.
extern "C" __global__ void __launch_bounds__(kMostThreads, 1)
    select_first(Rows<Bits> x, Order order, Result result, Rows<Key> maxima, Entry* spilled, u32* spilled_groups, u32 k,
                 u32 room, u32 group_room, u32 group_bits) {
  u32 row = blockIdx.x;
  Bins* histogram = &shared_memory<Bins>();
  Entry* on_chip = reinterpret_cast<Entry*>(histogram + blockDim.x);
  Entry* entries = spilled ? spilled + u64(row) * room : on_chip;
  u32* groups = spilled ? spilled_groups + u64(row) * group_room : reinterpret_cast<u32*>(on_chip + room);

  Candidates<Bits, Order> elements = {x, order, row, x.length};
  Entry cutoff = {};
  if (maxima.data) {
    Candidates<Key, AlreadyKeys> all = {maxima, {}, row, maxima.length};
    cutoff = find_cutoff(all, k, group_room, histogram);
    u32 chosen = collect(all, cutoff, group_room, [&](u32 place, Entry group) { groups[place] = group.index; });
    elements = {x, order, row, chosen << group_bits, groups, group_bits};
    cutoff.index = cutoff.index << group_bits | ((1 << group_bits) - 1);
  }

  // The groups' cutoff usually lets few enough elements through.
  u32 count = room + 1;
#pragma unroll 1
  for (bool has_cutoff = maxima.data; count > room; has_cutoff = false) {
    if (!has_cutoff) cutoff = find_cutoff(elements, k, smaller(room, k + k / 4 + 16), histogram);
    count = collect(elements, cutoff, room, [&](u32 place, Entry entry) { entries[place] = entry; });
  }
  if (spilled) return;
  emit_sorted(on_chip, count, k, [&](u32 rank, Entry entry) {
    result.write(row, rank, x[row][entry.index], entry.index);
  });
}
