// dk and dv: a block takes some keys through the queries of every head that shares them. Its scores are transposed.
#include "attention/backward.cuh"

GPURT_FLASH key_gradients(Heads<T> dk, int key_features, Heads<T> dv, int value_features, const RowFacts* facts,
                          Operands in, Problem problem, Grid grid) {
  grid.for_each_job<larger(kHead, kValue)>(false, [&](Job job) GPURT_INLINED {
    Sequence sequence(problem, job.sequence);
    Range keys = {job.row, job.row + kOwn};
    Sums<smaller(kHead, kOut)> key_totals;
    Sums<smaller(kValue, kOut)> value_totals;
    Sweep<false, true> sweep(in, sequence, job.row, facts + u64(job.sequence) * problem.rows());
    sweep.run(sequence.rows_that_see(keys), [&](int row) GPURT_INLINED {
      Scores scores = sweep.compare_first(), gradients = sweep.compare_second();
      with_checks(!sequence.sees_all({row, row + kStep}, keys), [&](bool checks) GPURT_INLINED {
        auto visit = [&](int own, int column, float& score, float& gradient) {
          const RowFacts& known = sweep.facts(column);
          int key = job.row + Scores::row(own);
          int position = kAddsMask ? sequence.query(row + column).position : known.position;
          position = row + column < sequence.rows() ? position : sequence.queries;
          int head = (sequence.kv_head - position) * int(problem.group.value) + row + column;
          score = weight_of(score_of(score, in, sequence, {head, position}, key, checks), known);
          differentiate(score, gradient, known, problem.dropout, key);
        };
        scores.for_each(visit, gradients);
      });
      sweep.mix_second(value_totals, scores, job.feature);
      sweep.mix_first(key_totals, gradients, job.feature);
    });

#pragma unroll
    for (int own = 0; own < Scores::kOwnRows; ++own) {
      Query key = {sequence.kv_head, job.row + Scores::row(own)};
      if (key.position >= problem.keys.longest) continue;
      key_totals.store_row(own, sequence.row_of(dk, key) + job.feature * dk.strides[3], dk.strides[3],
                           key_features - job.feature, problem.scale);
      value_totals.store_row(own, sequence.row_of(dv, key) + job.feature * dv.strides[3], dv.strides[3],
                             value_features - job.feature, problem.dropout.gain);
    }
  });
}
