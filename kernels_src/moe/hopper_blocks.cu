// A layer's first product on Hopper, in block-scaled fp8. It gathers its tokens, gates its results, and quantizes them.
//
// A tile has 128 gates and their 128 ups, so a quad of threads ends up with a whole block of a token's activations.
#include "fp8/scaling.cuh"
#include "moe/gather.cuh"
#include "ragged_dot/hopper_blocks.cuh"

constexpr int kResults = kColumns / 2, kOwn = kResults / 4;  // of a token, and those of them in one thread
static_assert(kBands == 1 && kResults == 128 && Activation::kGated && !Activation::kInterleaved);
static_assert(kRows <= 2 * kHelperThreads, "a helper can gather the scales of only two tokens");

// Quantizes one of this thread's two rows into the warp's subtile, and returns its scale.
GPURT_INLINE float quantize_row(WarpSubtile& subtile, int row, const Vector<float, kOwn>& values) {
  u32 amax = 0;
#pragma unroll
  for (float value : values.items) amax = larger(amax, magnitude_bits(value));
  // Dividing would slow the whole kernel by 3%. A scale that is not subnormal keeps the reciprocal finite.
  float scale = scale_for<Out>(largest_of_lanes<4>(amax));
  if (scale < 0x1p-126f) scale = 0x1p-126f;
  float inverse = fast_reciprocal(scale);
  auto pairs = bit_cast<Vector<u16, kOwn / 2>>(quantize<Out>(values, [&](float x, int) { return x * inverse; }));
#pragma unroll
  for (int i = 0; i < kOwn / 2; ++i) {
    static_cast<u16*>(subtile.chunk(row, i / 2))[i % 2 * 4 + lane_index() % 4] = pairs.items[i];
  }
  return scale;
}

GPURT_PERSISTENT(kCluster)
ragged_dot(const __grid_constant__ Tokens tokens, const __grid_constant__ TensorMap rhs,
           const __grid_constant__ TensorMap unused, const __grid_constant__ Problem problem,
           const __grid_constant__ Scaling scaling, const __grid_constant__ Matrix<float> out_scales) {
  Shared& block = shared_memory<Shared>();
  if (threadIdx.x == 0) prefetch(rhs);

  auto produce = [&] { load_weights(block, problem, rhs, [&](Tile tile) { return input_columns(problem, tile); }); };
  auto help = [&] {
    block.help(problem.steps(), [&](Tile tile) {
      ScaleCopier of_scales(problem, scaling, tile, input_columns(problem, tile), tokens.of_slot);
      return TokenCopier(problem, tokens, tile, of_scales);
    });
  };
  auto consume = [&](auto consumer) GPURT_INLINED {
    block.for_each_tile([&](Tile tile) GPURT_INLINED {
      Accumulator acc = {};
      multiply_blocks(consumer, acc, {problem.steps(), tile.rows});
      int first = first_row(consumer.warpgroup, 0) + shuffle(warp_in_warpgroup(), 0) * 16;
      if (first >= tile.rows) return;

      WeightColumns columns = input_columns(problem, tile);
      auto input = [&](int i) {
        if (!GPURT_HAS_BIAS) return acc.values[i];
        return acc.values[i] + convert<float>(problem.bias.at(tile.group, columns.at(Accumulator::n(i))));
      };
      WarpSubtile& subtile = block.results[consumer.warpgroup * 4 + warp_in_warpgroup()][0];
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        Vector<float, kOwn> values;
#pragma unroll
        for (int j = 0; j < kOwn; ++j) {
          int i = j / 2 * 4 + 2 * which + j % 2;
          values.items[j] = Activation::of(input(i), input(kResults / 2 + i)).value;
        }
        int row = lane_index() / 4 + 8 * which;
        float scale = quantize_row(subtile, row, values);
        if (first + row < tile.rows && lane_index() % 4 == 0) {
          out_scales.at(tile.row + first + row, tile.column_block) = scale;
        }
      }
      __syncwarp();
      Matrix<Out> out = problem.out.matrices.first.from(tile.row + first, columns.first);
      store_chunks(subtile, out, tile.rows - first, kResults);
      __syncwarp();
    });
  };
  block.run<224>(produce, help, consume);
}
