// The weight gradient of a ragged dot on any device. One block sums all of a group's k, so the order is fixed.
#include "ragged_dot/gradient_schedule.cuh"
#include "ragged_dot/portable.cuh"

// `rhs` is indexed (n, k). No scale varies along k.
extern "C" __global__ void __launch_bounds__(Shape::kThreads, 1)
ragged_dot(Matrix<const Lhs> lhs, Batch<const Rhs> rhs, Scales lhs_scales, Scales rhs_scales, GroupSizes sizes,
           Batch<Out> out, int m, int n, int k) {
  u32 across = ceil_div(n, Shape::kColumns);
  GradientSchedule<kBand> schedule(sizes, k, ceil_div(m, Shape::kRows), across);

  for (u32 index = blockIdx.x;; index += gridDim.x) {
    GradientTile tile = schedule.find(index);
    if (!tile.exists()) break;
    int row = tile.place / across * Shape::kRows, column = tile.place % across * Shape::kColumns;
    int rows = smaller(m - row, Shape::kRows), columns = n - column;

    Product product(shared_memory<Product::Shared>());
    product.multiply(ceil_div(tile.depth, Shape::kDepth), rows,
                     LhsLoader(lhs.from(row, tile.first_k), rows, tile.depth),
                     RhsLoader<Rhs>(rhs.from(0, column, tile.first_k), columns, tile.depth),
                     ScaleLoader<Shape>(lhs_scales, rhs_scales, 0, row, rows, column, columns));
    product.store(out.from(tile.group, row, column), rows, columns, [](float sum, int, int) { return sum; });
  }
}
