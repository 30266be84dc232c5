// Flash attention: a block takes some queries through their keys, and rescales its totals as the largest score grows.
// If there are few queries, blocks split the keys, and each writes its own result for combine.cu.
#include "attention/sweep.cuh"

using Out = GPURT_OUT;
using Totals = Sums<smaller(kValue, kOut)>;
constexpr int kRows = Scores::kOwnRows;

// One lane's part of the softmax of its rows so far.
struct Softmax {
  float largest[kRows], sum[kRows] = {};

  GPURT_INLINE Softmax() {
    for (float& each : largest) each = -infinity();
  }

  // Turns scores into weights.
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

  // A team's first warp takes over the others' work. The sweep's shared memory is free by now.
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

GPURT_INLINE Range share_of(Range keys, u32 split, u32 splits) {
  i64 length = ceil_div(ceil_div(larger(keys.end - keys.begin, 0), splits), kStep) * kStep;
  auto bound = [&](u32 index) { return int(smaller<i64>(keys.begin + index * length, keys.end)); };
  return {bound(split), bound(split + 1)};
}

// With several splits, `out` and `stats` have a batch for each split of each batch element, and a stat is the
// largest score and the sum, since a huge mask would swallow the logarithm. `stats` may be null.
GPURT_FLASH attention(Heads<Out> out, Heads<float> stats, int features, Operands in, Problem problem, Grid grid) {
  grid.for_each_job<kValue>(true, [&](Job job) GPURT_INLINED {
    Sequence sequence(problem, job.sequence);
    Range rows = {job.row, job.row + kOwn};
    Query queries[kRows];
    u32 noise[kRows];
#pragma unroll
    for (int own = 0; own < kRows; ++own) {
      queries[own] = sequence.query(job.row + Scores::row(own));
      noise[own] = kDrops ? sequence.noise(queries[own]) : 0;
    }

    Totals totals;
    Softmax softmax;
    Sweep<true, false> sweep(in, sequence, job.row);
    sweep.run(share_of(sequence.keys_seen_by(rows), job.split, grid.splits.value), [&](int key) GPURT_INLINED {
      Scores scores = sweep.compare_first();
      key += first_of_part();
      // Rows past the last are never stored, so they need no check.
      bool is_inside = sequence.sees_all({rows.begin, smaller(rows.end, problem.rows())}, {key, key + kPart});
      with_checks(!is_inside, [&](bool checks) GPURT_INLINED {
        scores.for_each([&](int own, int column, float& score) {
          score = score_of(score, in, sequence, queries[own], key + column, checks);
        });
      });
      softmax.advance(scores, totals);
      if constexpr (kDrops) {
        scores.for_each([&](int own, int column, float& weight) {
          weight *= problem.dropout.keeps(noise[own], key + column);
        });
      }
      sweep.mix_second(totals, scores, job.feature);
    });

    if constexpr (kTeam > 1) softmax.merge(totals);
    if (first_of_part() > 0) return;
    i64 batch = i64(sequence.batch) * grid.splits.value + job.split;
#pragma unroll
    for (int own = 0; own < kRows; ++own) {
      float sum = across_row(softmax.sum[own], [](float a, float b) { return a + b; });
      auto [head, position] = sequence.query(job.row + Scores::row(own));
      if (position >= problem.queries.longest) continue;
      if (sum == 0) totals.clear_row(own);  // of the NaNs that zero weights made of other rows' values
      totals.store_row(own, out.row(batch, head, position) + job.feature * out.strides[3], out.strides[3],
                       features - job.feature, sum == 0 ? 0 : problem.dropout.gain / sum);
      if (!stats.data || job.feature > 0 || Unit::column(0) > 0) continue;
      float *stat = stats.row(batch, head, position), largest = softmax.largest[own] / kToScore;
      if (grid.splits.value == 1) *stat = largest + logarithm(sum);
      if (grid.splits.value > 1) stat[0] = largest, stat[1] = sum;
    }
  });
}
