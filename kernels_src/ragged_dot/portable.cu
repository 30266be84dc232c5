// Ragged dot on any device, where the sizes split m.
#include "ragged_dot/portable.cuh"
#include "ragged_dot/schedule.cuh"

template <class Tile, class Codes>
GPURT_INLINE auto weight_loader(Batch<const Codes> rhs, const ScalesOf<Codes>& scales, int group, int column,
                                int columns, int k) {
  if constexpr (is_same<Codes, e2m1x2>) {
    using Loader = Mxfp4Loader<Tile, Shape::kThreads, GPURT_RHS_CHUNKED>;
    return Loader(rhs.from(group, column, 0), scales.grid.from(group, column, 0), columns, k);
  } else {
    return RhsLoader<Codes>(rhs.from(group, column, 0), columns, k);
  }
}

// The scales that are left for the sums. MXFP4's loader has applied its own.
GPURT_INLINE Scales for_sums(const Scales& scales) { return scales; }
GPURT_INLINE Scales for_sums(const ScalesOf<e2m1x2>&) { return {{}, 1, 1, 1}; }

// `rhs` is indexed (n, k).
extern "C" __global__ void __launch_bounds__(Shape::kThreads, 1)
ragged_dot(Matrix<const Lhs> lhs, Batch<const Rhs> rhs, Scales lhs_scales, ScalesOf<Rhs> rhs_scales, GroupSizes sizes,
           Matrix<const GPURT_BIAS> bias, Matrix<Out> out, int m, int n, int k, int clears) {
  Scales sum_scales = for_sums(rhs_scales);
  Schedule<Shape::kRows, Shape::kWarpRows, kBand> schedule(sizes, m, ceil_div(n, Shape::kColumns));

  for (u32 index = blockIdx.x;; index += gridDim.x) {
    Tile tile = schedule.find(index);
    if (!tile.exists()) break;
    int column = tile.column_block * Shape::kColumns, columns = n - column;

    Product product(shared_memory<Product::Shared>());
    product.multiply(ceil_div(k, Shape::kDepth), tile.rows, LhsLoader(lhs.from(tile.row, 0), tile.rows, k),
                     weight_loader<Product::TileB>(rhs, rhs_scales, tile.group, column, columns, k),
                     ScaleLoader<Shape>(lhs_scales, sum_scales, tile.group, tile.row, tile.rows, column, columns));
    product.store(out.from(tile.row, column), tile.rows, columns, [&](float sum, int, int j) {
      return GPURT_HAS_BIAS && j < columns ? sum + convert<float>(bias.at(tile.group, column + j)) : sum;
    });
  }

  constexpr int kWarps = Shape::kThreads / kWarpSize;
  if (clears) zero_rows(out, schedule.covered_rows(), m, n, blockIdx.x * kWarps + warp_index(), gridDim.x * kWarps);
}
