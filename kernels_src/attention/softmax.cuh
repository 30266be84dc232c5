// The online softmax of a block's resident rows.
#pragma once

#include "attention/main_loop.cuh"

constexpr int kRows = Scores::kOwnRows;

// One lane's running maximum and sum for each of its rows.
struct OnlineSoftmax {
  float row_max[kRows], sum[kRows] = {};

  GPURT_INLINE OnlineSoftmax() {
    for (float& each : row_max) each = -infinity();
  }

  // Turns scores into unnormalised weights, and rescales the accumulator to the new row maximum.
  template <class Acc>
  GPURT_INLINE void advance(Scores& scores, Acc& acc) {
    float next[kRows], rescale[kRows];
#pragma unroll
    for (int own = 0; own < kRows; ++own) next[own] = row_max[own];
    scores.for_each([&](int own, int, float score) { next[own] = max_float(next[own], score); });
#pragma unroll
    for (int own = 0; own < kRows; ++own) {
      float before = row_max[own];
      row_max[own] = reduce_row(next[own], [](float a, float b) { return max_float(a, b); });
      next[own] = row_max[own] == -infinity() ? 0 : row_max[own];
      rescale[own] = weight_of(before - next[own]);
      sum[own] *= rescale[own];
    }
    scores.for_each([&](int own, int, float& score) { sum[own] += score = weight_of(score - next[own]); });
    acc.for_each([&](int own, int, float& total) { total *= rescale[own]; });
  }

  GPURT_INLINE float row_sum(int own) const { return reduce_row(sum[own], [](float a, float b) { return a + b; }); }

  // Merges the partials of the warps that split each step into the first of them. It reuses the main loop's shared
  // memory, which is free by now.
  template <class Acc>
  GPURT_INLINE void merge(Acc& acc) {
    struct WarpPartials {
      float row_max[kRows][kThreads], sum[kRows][kThreads], acc[sizeof(Acc) / sizeof(float)][kThreads];
    };
    static_assert(kSplitWarps == 1 || sizeof(WarpPartials) <= GPURT_SHARED_BYTES);
    WarpPartials& partials = shared_memory<WarpPartials>();
    int i = 0, me = threadIdx.x;
    __syncthreads();
#pragma unroll
    for (int own = 0; own < kRows; ++own) partials.row_max[own][me] = row_max[own], partials.sum[own][me] = sum[own];
    acc.for_each([&](int, int, float total) { partials.acc[i++][me] = total; });
    __syncthreads();
#pragma unroll 1
    for (int other = me + kWarpSize; first_warp_column() == 0 && other < me + kSplitWarps * kWarpSize;
         other += kWarpSize) {
      float mine[kRows], theirs[kRows];
#pragma unroll
      for (int own = 0; own < kRows; ++own) {
        float both = max_float(row_max[own], partials.row_max[own][other]), base = both == -infinity() ? 0 : both;
        mine[own] = weight_of(row_max[own] - base), theirs[own] = weight_of(partials.row_max[own][other] - base);
        row_max[own] = both, sum[own] = sum[own] * mine[own] + partials.sum[own][other] * theirs[own];
      }
      i = 0;
      acc.for_each([&](int own, int, float& total) {
        total = total * mine[own] + partials.acc[i++][other] * theirs[own];
      });
    }
  }
};
