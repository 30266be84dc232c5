// dq: a block takes some queries through their keys.
#include "attention/backward.cuh"
#include "attention/softmax.cuh"

GPURT_FLASH query_gradient(Heads<T> dq, int features, RowFacts* facts, Operands in, Problem problem, Grid grid) {
  grid.for_each_job<kHead>(true, [&](Job job) GPURT_INLINED {
    Sequence sequence(problem, job.sequence);
    Range rows = {job.row, smaller(job.row + kOwn, problem.rows())};
    RowFacts known[kRows];
#pragma unroll
    for (int own = 0; own < kRows; ++own) {
      int row = job.row + Scores::row(own);
      known[own] = facts[u64(job.sequence) * problem.rows() + smaller(row, rows.end - 1)];
    }

    Sums<smaller(kHead, kOut)> totals;
    Softmax softmax;
    Sweep<true, true> sweep(in, sequence, job.row);
    sweep.run(sequence.keys_seen_by(rows), [&](int key) GPURT_INLINED {
      Scores scores = sweep.compare_first(), gradients = sweep.compare_second();
      with_checks(!sequence.sees_all(rows, {key, key + kStep}), [&](bool checks) GPURT_INLINED {
        auto visit = [&](int own, int column, float& score, float& gradient) {
          Query query = sequence.query(job.row + Scores::row(own));
          score = score_of(score, in, sequence, query, key + column, checks);
          if constexpr (!kAddsMask) {
            score = weight_of(score, known[own]);
            differentiate(score, gradient, known[own], problem.dropout, key + column);
          }
        };
        scores.for_each(visit, gradients);
      });
      if constexpr (kAddsMask) {
        softmax.advance(scores, totals);
        auto visit = [&](int own, int column, float& weight, float& gradient) {
          differentiate(weight, gradient, known[own], problem.dropout, key + column);
        };
        scores.for_each(visit, gradients);
      }
      sweep.mix_first(totals, gradients, job.feature);
    });

#pragma unroll
    for (int own = 0; own < kRows; ++own) {
      int row = job.row + Scores::row(own);
      float sum = kAddsMask ? softmax.row_sum(own) : 1, inverse_sum = sum == 0 ? 1 : 1 / sum;
      Query query = sequence.query(row);
      if (query.position >= problem.queries.longest) continue;
      if (kAddsMask && job.feature == 0 && Unit::column(0) == 0) {
        RowFacts& exact = facts[u64(job.sequence) * problem.rows() + row];
        exact.stat = sum == 0 ? infinity() : softmax.largest[own], exact.inverse_sum = inverse_sum;
      }
      totals.store_row(own, sequence.row_of(dq, query) + job.feature * dq.strides[3], dq.strides[3],
                       features - job.feature, problem.scale * inverse_sum);
    }
  });
}
