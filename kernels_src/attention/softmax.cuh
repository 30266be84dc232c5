// The online softmax of a block's own rows.
#pragma once

#include "attention/sweep.cuh"

constexpr int kRows = Scores::kOwnRows;

// One lane's part of the softmax of its rows so far.
struct Softmax {
  float largest[kRows], sum[kRows] = {};

  GPURT_INLINE Softmax() {
    for (float& each : largest) each = -infinity();
  }

  // Turns scores into weights, and rescales the totals to the new largest score.
  template <class Totals>
  GPURT_INLINE void advance(Scores& scores, Totals& totals) {
    float next[kRows], shrink[kRows];
#pragma unroll
    for (int own = 0; own < kRows; ++own) next[own] = largest[own];
    scores.for_each([&](int own, int, float score) { next[own] = greatest(next[own], score); });
#pragma unroll
    for (int own = 0; own < kRows; ++own) {
      float before = largest[own];
      largest[own] = across_row(next[own], [](float a, float b) { return greatest(a, b); });
      next[own] = largest[own] == -infinity() ? 0 : largest[own];
      shrink[own] = weight_of(before - next[own]);
      sum[own] *= shrink[own];
    }
    scores.for_each([&](int own, int, float& score) { sum[own] += score = weight_of(score - next[own]); });
    totals.for_each([&](int own, int, float& total) { total *= shrink[own]; });
  }

  GPURT_INLINE float row_sum(int own) const { return across_row(sum[own], [](float a, float b) { return a + b; }); }

  // A team's first warp takes over the others' work. The sweep's shared memory is free by now.
  template <class Totals>
  GPURT_INLINE void merge(Totals& totals) {
    struct Board {
      float largest[kRows][kThreads], sum[kRows][kThreads], totals[sizeof(Totals) / sizeof(float)][kThreads];
    };
    static_assert(kTeam == 1 || sizeof(Board) <= GPURT_SHARED_BYTES);
    Board& board = shared_memory<Board>();
    int i = 0, me = threadIdx.x;
    __syncthreads();
#pragma unroll
    for (int own = 0; own < kRows; ++own) board.largest[own][me] = largest[own], board.sum[own][me] = sum[own];
    totals.for_each([&](int, int, float total) { board.totals[i++][me] = total; });
    __syncthreads();
#pragma unroll 1
    for (int other = me + kWarpSize; first_of_part() == 0 && other < me + kTeam * kWarpSize; other += kWarpSize) {
      float mine[kRows], theirs[kRows];
#pragma unroll
      for (int own = 0; own < kRows; ++own) {
        float both = greatest(largest[own], board.largest[own][other]), base = both == -infinity() ? 0 : both;
        mine[own] = weight_of(largest[own] - base), theirs[own] = weight_of(board.largest[own][other] - base);
        largest[own] = both, sum[own] = sum[own] * mine[own] + board.sum[own][other] * theirs[own];
      }
      i = 0;
      totals.for_each([&](int own, int, float& total) {
        total = total * mine[own] + board.totals[i++][other] * theirs[own];
      });
    }
  }
};
