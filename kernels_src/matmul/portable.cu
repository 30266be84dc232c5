// out = alpha * a @ b for a batch of matrices, on any device. Blocks stride over the tiles.
// gpurt/ops/matmul/portable.py sets the GPURT_ macros.
#include "gpurt/tile/main_loop.cuh"

using namespace gpurt;

using In = GPURT_IN;
using Out = GPURT_OUT;
using Shape = Tiling<GPURT_TILING>;
using Product = BlockProduct<In, Out, Shape, Major::GPURT_A_MAJOR, Major::GPURT_B_MAJOR, GPURT_TF32>;
using LoaderA = MatrixLoader<Product::TileA, Shape::kThreads, true>;
using LoaderB = MatrixLoader<Product::TileB, Shape::kThreads, true>;
static_assert(sizeof(Product::Shared) == GPURT_SHARED_BYTES);

constexpr u32 kBand = 16;

// `b` is indexed (n, k). Both operands have chunked rows, in their memory order.
extern "C" __global__ void __launch_bounds__(Shape::kThreads, 1)
matmul(Batch<const In> a, Batch<const In> b, Batch<Out> out, int batch, int m, int n, int k, float alpha) {
  u32 down = ceil_div(m, Shape::kRows), across = ceil_div(n, Shape::kColumns), tiles = down * across;

  for (u64 item = blockIdx.x; item < u64(batch) * tiles; item += gridDim.x) {
    u32 index = item / tiles;
    TileCoord place = TileCoord::rasterize(item - u64(index) * tiles, down, across, kBand);
    int row = place.down * Shape::kRows, column = place.across * Shape::kColumns;
    int rows = smaller(m - row, Shape::kRows), columns = n - column;

    Product product(shared_memory<Product::Shared>());
    product.multiply(ceil_div(k, Shape::kDepth), rows, LoaderA(a.from(index, row, 0), rows, k),
                     LoaderB(b.from(index, column, 0), columns, k));
    product.store(out.from(index, row, column), rows, columns, [&](float sum, int, int) { return alpha * sum; });
  }
}
