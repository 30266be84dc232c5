// Computes dq. A block keeps a tile of queries, and loops over their keys.
#include "attention/backward.cuh"
#include "attention/softmax.cuh"

GPURT_FLASH query_gradient(Heads<T> dq, int features, RowStats* row_stats, Operands in, Problem problem,
                           Extras extras, Scheduler scheduler) {
  scheduler.for_each_tile<kHead>(true, [&](WorkTile work) GPURT_INLINED {
    Sequence sequence(problem, extras, work.sequence, work.packed);
    Range rows = {work.row, smaller(work.row + kBlockRows, sequence.stored_rows())};
    RowStats saved[kRows];
#pragma unroll
    for (int own = 0; own < kRows; ++own) {
      int row = work.row + Scores::row(own);
      saved[own] = row_stats[sequence.first_row() + smaller(row, rows.end - 1)];
    }

    Accumulator<smaller(kHead, kOut)> acc;
    OnlineSoftmax softmax;
    MainLoop<true, true> loop(in, sequence, work.row);
    loop.run(sequence.keys_seen_by(rows), [&](int key) GPURT_INLINED {
      Scores scores = loop.multiply_q_k(), gradients = loop.multiply_dout_v();
      with_checks(!sequence.sees_all(rows, {key, key + kStep}), [&](bool checks) GPURT_INLINED {
        auto visit = [&](int own, int column, float& score, float& gradient) {
          Query query = sequence.query(work.row + Scores::row(own));
          float cap_slope;
          score = score_of(score, in, sequence, query, key + column, checks, cap_slope);
          if constexpr (!kAddsMask) {
            score = weight_of(score, saved[own]);
            differentiate(score, gradient, saved[own], problem.dropout, key + column);
            if constexpr (kCaps) gradient *= cap_slope;
          } else if constexpr (kCaps) {
            // The slope stands in for the weight, which comes later, so that it needs no register until then.
            differentiate(cap_slope, gradient, saved[own], problem.dropout, key + column);
          }
        };
        scores.for_each(visit, gradients);
      });
      if constexpr (kAddsMask) {
        softmax.advance(scores, acc);
        auto visit = [&](int own, int column, float& weight, float& gradient) {
          if constexpr (kCaps) {
            gradient *= weight;
          } else {
            differentiate(weight, gradient, saved[own], problem.dropout, key + column);
          }
        };
        scores.for_each(visit, gradients);
      }
      loop.accumulate_q_or_k(acc, gradients, work.feature);
    });

#pragma unroll
    for (int own = 0; own < kRows; ++own) {
      int row = work.row + Scores::row(own);
      float sum = kAddsMask ? softmax.row_sum(own) : 1, row_max = softmax.row_max[own], scale = problem.scale;
      Query query = sequence.query(row);
      if constexpr (kAddsMask && kHasSinks) scale *= add_sink(sink_of(extras, query.head), row_max, sum);
      float inverse_sum = sum == 0 ? 1 : 1 / sum;
      if (query.position >= sequence.stored_queries()) continue;
      if (kAddsMask && work.feature == 0 && Mma::column(0) == 0) {
        RowStats& exact = row_stats[sequence.first_row() + row];
        exact.stat = sum == 0 ? infinity() : row_max, exact.inverse_sum = inverse_sum;
      }
      acc.store_row(own, sequence.row_of(dq, query) + work.feature * dq.strides[3], dq.strides[3],
                    features - work.feature, scale * inverse_sum);
    }
  });
}
