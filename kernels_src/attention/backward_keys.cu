// Computes dk and dv. A block keeps a tile of keys, and loops over the queries of every head that shares them. Its
// scores are transposed.
#include "attention/backward.cuh"

GPURT_FLASH key_gradients(Heads<T> dk, int key_features, Heads<T> dv, int value_features, const RowStats* row_stats,
                          Operands in, Problem problem, Extras extras, Scheduler scheduler) {
  scheduler.for_each_tile<larger(kHead, kValue)>(false, [&](WorkTile work) GPURT_INLINED {
    Sequence sequence(problem, extras, work.sequence, work.packed);
    Range keys = {work.row, work.row + kBlockRows};
    Accumulator<smaller(kHead, kOut)> dk_acc;
    Accumulator<smaller(kValue, kOut)> dv_acc;
    MainLoop<false, true> loop(in, sequence, work.row, row_stats + sequence.first_row());
    loop.run(sequence.rows_that_see(keys), [&](int row) GPURT_INLINED {
      Scores scores = loop.multiply_q_k(), gradients = loop.multiply_dout_v();
      with_checks(!sequence.sees_all({row, row + kStep}, keys), [&](bool checks) GPURT_INLINED {
        auto visit = [&](int own, int column, float& score, float& gradient) {
          const RowStats& saved = loop.row_stats(column);
          int key = work.row + Scores::row(own);
          int position = kAddsMask ? sequence.query(row + column).position : saved.position - sequence.first_query;
          position = row + column < sequence.rows() ? position : sequence.queries;
          int head = (sequence.kv_head - position) * int(problem.group.value) + row + column;
          float cap_slope;
          score = weight_of(score_of(score, in, sequence, {head, position}, key, checks, cap_slope), saved);
          differentiate(score, gradient, saved, problem.dropout, key);
          if constexpr (kCaps) gradient *= cap_slope;
        };
        scores.for_each(visit, gradients);
      });
      loop.accumulate_v_or_dout(dv_acc, scores, work.feature);
      loop.accumulate_q_or_k(dk_acc, gradients, work.feature);
    });

#pragma unroll
    for (int own = 0; own < Scores::kOwnRows; ++own) {
      int key = work.row + Scores::row(own);
      if (key >= sequence.stored_keys()) continue;
      dk_acc.store_row(own, sequence.row_of_key(dk, key) + work.feature * dk.strides[3], dk.strides[3],
                       key_features - work.feature, problem.scale);
      dv_acc.store_row(own, sequence.row_of_key(dv, key) + work.feature * dv.strides[3], dv.strides[3],
                       value_features - work.feature, problem.dropout.gain);
    }
  });
}
