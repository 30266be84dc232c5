// A layer's second product and its weighted sum, for a few tokens. A block takes its columns of every chosen expert,
// as one long k. It starts while decoding_up.cu ends, and loads its first weights before it waits.
#include "moe/decoding.cuh"

// Steps through a warp's fragments. Those of all the experts are dealt to the warps in turn.
struct Cursor {
  u64 left, served = 0;  // the pairs of this expert and the later ones, and those of this one
  u32 expert = 0;
  int index;

  GPURT_INLINE Cursor(const Pairs& pairs, int fragments) : left(pairs.used()), index(fragments) {
    advance(pairs, fragments, warp_index());
  }

  GPURT_INLINE void advance(const Pairs& pairs, int fragments, int count = kWarps) {
#pragma unroll 1
    for (index += count; index >= fragments && (left &= ~served); index -= fragments) {
      expert = pairs.expert(Pairs::first(left)), served = pairs.of_expert(expert);
    }
  }
};

GPURT_DECODING_KERNEL decoding_down(Matrix<T> out, Matrix<const T> hidden, const __grid_constant__ Weights weights,
                                    const __grid_constant__ Choices choices,
                                    Matrix<const GPURT_WEIGHT> routing_weights) {
  Pairs pairs(choices);
  int column = blockIdx.x * kTileColumns + lane_index() / 4, fragments = ceil_div(weights.k, Fragment::kDepth);
  int columns[2] = {smaller(column, weights.n - 1), smaller(column + 8, weights.n - 1)};
  LaneAccumulator totals = {};
  bool has_waited = false;
#pragma unroll 1
  for (Cursor at(pairs, fragments); at.left; at.advance(pairs, fragments)) {
    Fragment fragment(weights, at.expert, columns, at.index);
    float biases[2] = {}, factors[2] = {};
    for (int i = 0; at.index == 0 && i < 2; ++i) biases[i] = weights.bias_at(at.expert, columns[i]);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      int token = summed_token(which);
#pragma unroll 1
      for (u64 own = at.served & pairs.of_token(token); own; own &= own - 1) {
        factors[which] += convert<float>(routing_weights.at(token, Pairs::first(own) - token * choices.per_token));
      }
    }
    if (!has_waited) wait_for_previous_kernel();
    has_waited = true;

    int row = Pairs::first(at.served & pairs.of_token(loaded_token()));
    LaneAccumulator sums = {biases[0], biases[0], biases[1], biases[1]};
    fragment.multiply(sums, row < 0 ? nullptr : &hidden.at(row, 0));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (at.served & pairs.of_token(summed_token(i % 2))) totals.items[i] += factors[i % 2] * sums.items[i];
    }
  }
  wait_for_previous_kernel();
  if (!add_across_warps(totals)) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    int token = summed_token(i % 2), own = column + i / 2 * 8;
    if (pairs.of_token(token) && own < weights.n) out.at(token, own) = convert<T>(totals.items[i]);
  }
}
