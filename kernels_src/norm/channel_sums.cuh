// Adds up, for each channel of a tile, what its threads have summed over their own pixels.
#pragma once

#include "norm/partials.cuh"
#include "norm/tiles.cuh"

namespace gpurt {

template <class T>
class ChannelSums {
 public:
  // The whole block makes this together. A thread has `own(c)` for the c-th channel of its access `held`.
  template <class Own>
  GPURT_INLINE ChannelSums(const Thread& thread, int held, Own own) : thread_(thread) {
    __shared__ T table[kMostThreads * kChannels];
    int width = thread.tiling.across * kChannels;
    __syncthreads();  // The table's last contents may still be being read.
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (thread.is_placed()) table[thread.row * width + thread.column * kChannels + c] = own(c);
    }
    add_rows(table, thread.tiling.down, width);
    totals_ = table;
    first_ = (thread.strip * kHeld + held) * width, count_ = smaller(width, thread.tiling.channels - first_);
  }

  // `partials` is [samples, splits, channels].
  GPURT_INLINE void write_by_channel(T* partials) const {
    const Tiling& tiling = thread_.tiling;
    T* row = partials + (thread_.sample * tiling.splits + thread_.split) * tiling.channels + first_;
#pragma unroll 1
    for (int i = threadIdx.x; i < count_; i += blockDim.x) row[i] = totals_[i];
  }

  // Adds up term(total, channel) over each `bundle` adjacent channels, which are in one group. `partials` is
  // [samples, channels / bundle, splits], so that a group's are contiguous.
  template <class Term>
  GPURT_INLINE void write_by_group(T* partials, int bundle, Term term) const {
    const Tiling& tiling = thread_.tiling;
#pragma unroll 1
    for (int i = threadIdx.x * bundle; i < count_; i += blockDim.x * bundle) {
      T sum = {};
#pragma unroll 1
      for (int j = i; j < i + bundle; ++j) sum += term(totals_[j], first_ + j);
      i64 index = thread_.sample * (tiling.channels / bundle) + (first_ + i) / bundle;
      partials[index * tiling.splits + thread_.split] = sum;
    }
  }

 private:
  const Thread& thread_;
  const T* totals_;
  int first_, count_;
};

}  // namespace gpurt
