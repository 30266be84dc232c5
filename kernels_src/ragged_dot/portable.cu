// Ragged dot on any device, where the sizes split m.
#include "ragged_dot/portable.cuh"
#include "ragged_dot/schedule.cuh"

// `rhs` is indexed (n, k).
extern "C" __global__ void __launch_bounds__(Shape::kThreads, 1)
ragged_dot(Matrix<const Lhs> lhs, Batch<const Rhs> rhs, Scales lhs_scales, Scales rhs_scales, GroupSizes sizes,
           Matrix<const GPURT_BIAS> bias, Matrix<Out> out, int m, int n, int k, int clears) {
  Schedule<Shape::kRows, Shape::kWarpRows, kBand> schedule(sizes, m, ceil_div(n, Shape::kColumns));

  for (u32 index = blockIdx.x;; index += gridDim.x) {
    Tile tile = schedule.find(index);
    if (!tile.exists()) break;
    int column = tile.column_block * Shape::kColumns, columns = n - column;

    Product product(shared_memory<Product::Shared>());
    product.multiply(ceil_div(k, Shape::kDepth), tile.rows, LhsLoader(lhs.from(tile.row, 0), tile.rows, k),
                     RhsLoader(rhs.from(tile.group, column, 0), columns, k),
                     ScaleLoader<Shape>(lhs_scales, rhs_scales, tile.group, tile.row, tile.rows, column, columns));
    product.store(out.from(tile.row, column), tile.rows, columns, [&](float sum, int, int j) {
      return GPURT_HAS_BIAS && j < columns ? sum + convert<float>(bias.at(tile.group, column + j)) : sum;
    });
  }

  constexpr int kWarps = Shape::kThreads / kWarpSize;
  if (clears) zero_rows(out, schedule.covered_rows(), m, n, blockIdx.x * kWarps + warp_index(), gridDim.x * kWarps);
}
