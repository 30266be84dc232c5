// A block's radix select. It finds a cutoff: an entry such that at least k candidates, but not too many, precede or
// equal it.
//
// Each pass builds a histogram of the range that still contains the cutoff. The first range spans only the keys that
// occur, so one pass is usually enough. If too many candidates tie on the last key, further passes select on their
// indices.
#pragma once

#include "top_k/order.cuh"

namespace gpurt {

constexpr int kMaxThreads = 1024, kBinsPerThread = 4;
using Bins = Vector<u32, kBinsPerThread>;

struct Range {
  Key low, high;
};

struct Bin {
  u32 number, size, above;
};

GPURT_INLINE int bit_length(u64 value) { return value >> 32 ? 64 - __clz(int(value >> 32)) : 32 - __clz(int(value)); }

GPURT_INLINE Range warp_range(Range range) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    range.low = smaller(range.low, partner_key(range.low, distance));
    range.high = larger(range.high, partner_key(range.high, distance));
  }
  return range;
}

// Returns a range of keys that contains the first k.
template <class Source>
GPURT_INLINE Range first_range(const Source& source, u32 k) {
  __shared__ Range of_warps[kMaxThreads / kWarpSize];
  Range mine = {kTopKey, 0};
  source.for_each([&](Entry entry) { mine = {smaller(mine.low, entry.key), larger(mine.high, entry.key)}; });
  // The smallest of k threads' maxima is a lower bound on the k-th key, which keeps most keys out of the histogram.
  if (k <= blockDim.x && k * Source::kRun <= source.count) mine.low = threadIdx.x < k ? mine.high : kTopKey;
  mine = warp_range(mine);
  if (lane_index() == 0) of_warps[warp_index()] = mine;
  __syncthreads();
  return warp_range(of_warps[smaller<u32>(lane_index(), blockDim.x / kWarpSize - 1)]);
}

// The bin in which the running total reaches `wanted`.
GPURT_INLINE Bin find_bin(const Bins* histogram, u32 wanted) {
  __shared__ u32 of_warps[kMaxThreads / kWarpSize];
  __shared__ Bin found;
  Bins mine = histogram[threadIdx.x];
  u32 sum = 0;
#pragma unroll
  for (u32 size : mine.items) sum += size;
  u32 through = sum;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    u32 earlier = shuffle_up(through, distance);
    through += lane_index() >= distance ? earlier : 0;
  }
  if (lane_index() == kWarpSize - 1) of_warps[warp_index()] = through;
  __syncthreads();
  u32 above = lane_index() < warp_index() ? of_warps[lane_index()] : 0;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) above += shuffle(above, lane_index() ^ distance);
  above += through - sum;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) {
    if (above < wanted && wanted <= above + mine.items[i]) {
      found = {threadIdx.x * kBinsPerThread + i, mine.items[i], above};
    }
    above += mine.items[i];
  }
  __syncthreads();
  return found;
}

// Returns an entry that between k and `capacity` candidates precede or equal. The block's size must be a power of two.
template <class Source>
GPURT_INLINE Entry find_cutoff(const Source& source, u32 k, u32 capacity, Bins* histogram) {
  if (source.count <= capacity) return {kLastIndex, 0};
  Range range = first_range(source, k);
  int bin_bits = bit_length(blockDim.x * kBinsPerThread - 1);
  u32 above = 0;        // candidates beyond the range
  bool in_tie = false;  // then the range is of inverted indices, among those whose key is `tied`
  Key tied = 0;
#pragma unroll 1
  for (;;) {
    if (!in_tie && range.low == range.high) {
      in_tie = true, tied = range.low;
      range = {~(source.rows.length - 1), kLastIndex};
    }
    Key span = range.high - range.low;
    int shift = larger(bit_length(span) - bin_bits, 0);
    histogram[threadIdx.x] = {};
    __syncthreads();
    source.for_each([&](Entry entry) {
      Key depth = range.high - (in_tie ? Key(~entry.index) : entry.key);  // it wraps round if above the range
      if (depth <= span && (!in_tie || entry.key == tied)) {
        atomicAdd(reinterpret_cast<u32*>(histogram) + u32(depth >> shift), 1u);
      }
    });
    __syncthreads();
    Bin bin = find_bin(histogram, k - above);
    Key depth = Key(bin.number) << shift;
    range = {range.high - smaller(depth + ((Key(1) << shift) - 1), span), range.high - depth};
    above += bin.above;
    if (above + bin.size <= capacity) return in_tie ? Entry{~u32(range.low), tied} : Entry{kLastIndex, range.low};
  }
}

// Counts the candidates that precede or equal `cutoff`, and calls store(place, entry) for up to `capacity` of them, in
// no particular order.
template <class Source, class Store>
GPURT_INLINE u32 collect(const Source& source, Entry cutoff, u32 capacity, Store store) {
  __shared__ u32 count;
  __syncthreads();
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  source.for_each([&](Entry entry) {
    if (cutoff.precedes(entry)) return;
    if (u32 place = atomicAdd(&count, 1u); place < capacity) store(place, entry);
  });
  __syncthreads();
  return count;
}

}  // namespace gpurt
