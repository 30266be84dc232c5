// Ragged dot on any device. A persistent grid takes the tiles in turn, and every warp of a block
// both loads and multiplies. gpurt/ops/ragged_dot/portable.py sets the GPURT_ macros.
#include "gpurt/tile/main_loop.cuh"
#include "ragged_dot/schedule.cuh"

using namespace gpurt;

using In = GPURT_IN;
using Out = GPURT_OUT;
using Bias = GPURT_BIAS;
using Shape = Tiling<GPURT_TILING>;
using Product = BlockProduct<In, Out, Shape, Major::k, Major::GPURT_RHS_MAJOR, GPURT_TF32>;
using TokenLoader = MatrixLoader<Product::TileA, Shape::kThreads, true>;
using WeightLoader = MatrixLoader<Product::TileB, Shape::kThreads, GPURT_RHS_CHUNKED>;
static_assert(sizeof(Product::Shared) == GPURT_SHARED_BYTES);

constexpr int kBand = 16;

// `lhs` has chunked rows. `rhs` is the first group's matrix, indexed (n, k). `bias` may be null.
extern "C" __global__ void __launch_bounds__(Shape::kThreads, 1)
ragged_dot(Matrix<const In> lhs, Matrix<const In> rhs, i64 rhs_group_stride, GroupSizes sizes,
           Matrix<const Bias> bias, Matrix<Out> out, int m, int n, int k) {
  Schedule<Shape::kRows, Shape::kWarpRows, kBand> schedule(sizes, m, ceil_div(n, Shape::kColumns));

  for (u32 index = blockIdx.x;; index += gridDim.x) {
    Tile tile = schedule.find(index);
    if (!tile.exists()) break;
    int column = tile.column_block * Shape::kColumns, columns = n - column;
    Matrix<const In> weights = rhs.from(column, 0);
    weights.data += tile.group * rhs_group_stride;

    Product product(shared_memory<Product::Shared>());
    product.multiply(ceil_div(k, Shape::kDepth), tile.rows, TokenLoader(lhs.from(tile.row, 0), tile.rows, k),
                     WeightLoader(weights, columns, k));
    product.store(out.from(tile.row, column), tile.rows, columns, [&](float sum, int, int j) {
      return GPURT_HAS_BIAS && j < columns ? sum + convert<float>(bias.at(tile.group, column + j)) : sum;
    });
  }

  constexpr int kWarps = Shape::kThreads / kWarpSize;
  zero_rows(out, schedule.covered_rows(), m, n, blockIdx.x * kWarps + warp_index(), gridDim.x * kWarps);
}
