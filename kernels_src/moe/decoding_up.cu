// A layer's first product and activation, for a few tokens. There are blocks for every pair, and those of an expert's
// first pair serve all its tokens. A token's activations go to the row of its own first pair with that expert.
#include "moe/activation.cuh"
#include "moe/decoding.cuh"

using Activation = ExpertActivation<Expert::GPURT_ACTIVATION>;

// With a gate, a lane's two columns are a gate and its up projection.
constexpr int kResults = Activation::kGated ? kTileColumns / 2 : kTileColumns;

GPURT_DECODING_KERNEL decoding_up(Matrix<T> hidden, Matrix<const T> x, const __grid_constant__ Weights weights,
                                  const __grid_constant__ Choices choices) {
  launch_dependents();
  Pairs pairs(choices);
  int width = Activation::kGated ? weights.n / 2 : weights.n, tiles = ceil_div(width, kResults);
  int pair = blockIdx.x / tiles, result = blockIdx.x % tiles * kResults + lane_index() / 4;
  u32 expert = pairs.expert(pair);
  u64 served = pairs.of_expert(expert);
  if (expert == choices.experts || Pairs::first(served) != pair) return;

  int columns[2] = {result, smaller(result + (Activation::kGated ? width : 8), weights.n - 1)};
  if (Activation::kInterleaved) columns[0] = 2 * result, columns[1] = 2 * result + 1;
  float biases[2] = {weights.bias_at(expert, columns[0]), weights.bias_at(expert, columns[1])};
  const T* token = served & pairs.of_token(loaded_token()) ? &x.at(loaded_token(), 0) : nullptr;
  LaneAccumulator sums = {};
#pragma unroll 1
  for (int index = warp_index(); index < ceil_div(weights.k, Fragment::kDepth); index += kWarps) {
    Fragment(weights, expert, columns, index).multiply(sums, token);
  }
  if (!add_across_warps(sums)) return;

#pragma unroll
  for (int which = 0; which < 2; ++which) {
    int row = Pairs::first(served & pairs.of_token(summed_token(which)));
    if (row < 0) continue;
    auto input = [&](int i) { return convert<float>(convert<T>(sums.items[2 * i + which] + biases[i])); };
    hidden.at(row, result) = convert<T>(Activation::of(input(0), input(1)).value);
    if (!Activation::kGated && result + 8 < width) {
      hidden.at(row, result + 8) = convert<T>(Activation::of(input(1), 1).value);
    }
  }
}
