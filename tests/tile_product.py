"""One block's product on the matrix-tile layer, in any input type."""

SOURCE = """
#include "gpurt/tile/main_loop.cuh"
using namespace gpurt;
using Shape = Tiling<32, 32, 64, 2, 16, 32>;
using Product = BlockProduct<GPURT_IN, float, Shape, Major::k, Major::mn, false>;

extern "C" __global__ void __launch_bounds__(Shape::kThreads)
product(float* out, const GPURT_IN* a, const GPURT_IN* b, int k) {
  Product block(shared_memory<Product::Shared>());
  block.multiply(ceil_div(k, 64), 32, MatrixLoader<Product::TileA, Shape::kThreads, true>({a, k, 1}, 32, k),
                 MatrixLoader<Product::TileB, Shape::kThreads, true>({b, 1, 32}, 32, k));
  block.store({out, 32, 1}, 32, 32, [](float sum, int, int) { return sum; });
}
"""
SHARED_BYTES = 16 << 10
