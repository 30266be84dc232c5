// Flash attention: a block takes some queries through their keys, and rescales its totals as the largest score grows.
// If there are few queries, blocks split the keys, and each writes its own result for combine.cu.
#include "attention/softmax.cuh"

using Out = GPURT_OUT;
using Totals = Sums<smaller(kValue, kOut)>;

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
      float sum = softmax.row_sum(own);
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
