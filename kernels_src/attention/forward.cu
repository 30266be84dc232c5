// Flash attention's forward pass. A block keeps a tile of queries, loops over their keys, and rescales its accumulator
// as the row maximum grows. If there are few queries, several blocks split the keys (split-KV), and each writes a
// partial result for combine.cu.
#include "attention/softmax.cuh"

using Out = GPURT_OUT;
using Acc = Accumulator<smaller(kValue, kOut)>;

GPURT_INLINE Range split_range(Range keys, u32 split, u32 splits) {
  i64 length = ceil_div(ceil_div(larger(keys.end - keys.begin, 0), splits), kStep) * kStep;
  auto bound = [&](u32 index) { return int(smaller<i64>(keys.begin + index * length, keys.end)); };
  return {bound(split), bound(split + 1)};
}

// With several splits, `out` and `stats` have a batch entry for each split of each batch element. A stat is then the
// row's maximum and its sum, since adding a huge mask to the sum's logarithm would lose it. `stats` may be null.
GPURT_FLASH attention(Heads<Out> out, Heads<float> stats, int features, Operands in, Problem problem,
                      Extras extras, Scheduler scheduler) {
  scheduler.for_each_tile<kValue>(true, [&](WorkTile work) GPURT_INLINED {
    Sequence sequence(problem, extras, work.sequence, work.packed);
    Range rows = {work.row, work.row + kBlockRows};
    Query queries[kRows];
    u32 row_seed[kRows];
#pragma unroll
    for (int own = 0; own < kRows; ++own) {
      queries[own] = sequence.query(work.row + Scores::row(own));
      row_seed[own] = kDrops ? sequence.row_seed(queries[own]) : 0;
    }

    Acc acc;
    OnlineSoftmax softmax;
    MainLoop<true, false> loop(in, sequence, work.row);
    loop.run(split_range(sequence.keys_seen_by(rows), work.split, scheduler.splits.value), [&](int key) GPURT_INLINED {
      Scores scores = loop.multiply_q_k();
      key += first_warp_column();
      // Rows past the last are never stored, so they need no check.
      bool is_inside = sequence.sees_all({rows.begin, smaller(rows.end, sequence.stored_rows())},
                                         {key, key + kWarpStep});
      with_checks(!is_inside, [&](bool checks) GPURT_INLINED {
        scores.for_each([&](int own, int column, float& score) {
          float unused;
          score = score_of(score, in, sequence, queries[own], key + column, checks, unused);
          if (!loop.has_page(first_warp_column() + column)) score = -infinity();
        });
      });
      softmax.advance(scores, acc);
      if constexpr (kDrops) {
        scores.for_each([&](int own, int column, float& weight) {
          weight *= problem.dropout.keeps(row_seed[own], key + column);
        });
      }
      loop.accumulate_v_or_dout(acc, scores, work.feature);
    });

    if constexpr (kSplitWarps > 1) softmax.merge(acc);
    if (first_warp_column() > 0) return;
    i64 batch = i64(sequence.batch) * scheduler.splits.value + work.split;
#pragma unroll
    for (int own = 0; own < kRows; ++own) {
      float sum = softmax.row_sum(own);
      auto [head, position] = sequence.query(work.row + Scores::row(own));
      if (position >= sequence.stored_queries()) continue;
      if (sum == 0) acc.clear_row(own);  // zero weights times NaNs in masked values give NaNs
      float row_max = softmax.row_max[own] / kToScore, gain = problem.dropout.gain;
      // The sink counts once, as a key of the first split.
      if (kHasSinks && work.split == 0 && position < sequence.queries) {
        gain *= add_sink(sink_of(extras, head), row_max, sum);
      }
      position += sequence.first_query;
      acc.store_row(own, out.row(batch, head, position) + work.feature * out.strides[3], out.strides[3],
                    features - work.feature, sum == 0 ? 0 : gain / sum);
      if (!stats.data || work.feature > 0 || Mma::column(0) > 0) continue;
      float* stat = stats.row(batch, head, position);
      if (scheduler.splits.value == 1) *stat = row_max + natural_log(sum);
      if (scheduler.splits.value > 1) stat[0] = row_max, stat[1] = sum;
    }
  });
}
