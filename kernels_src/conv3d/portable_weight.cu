// conv3d's weight gradient on any device, as an implicit GEMM: its rows run over the taps and then the channels, its
// columns are filters, and its k is the pixels. Split-K divides those into `splits` partials.
#include "conv3d/windows.cuh"

using Product = BlockProduct<In, float, Shape, Major::mn, Major::mn, GPURT_TF32>;
using DyLoader = MatrixLoader<Product::TileB, Shape::kThreads, true>;
static_assert(sizeof(Product::Shared) == GPURT_SHARED_BYTES);

// A thread's chunks all belong to one tap, and each to a different pixel.
class WindowLoader : public ChunkMover<Product::TileA, Shape::kDepth, false> {
 public:
  static constexpr bool kAllowsPrefetch = kHasAsyncCopies && GPURT_MASKED;  // A Window's divisions take the registers.

  GPURT_INLINE WindowLoader(const Input& x, const Geometry& geometry, u32 first_chunk, u32 begin, u32 end)
      : x_(x), geometry_(geometry), tap_(x, geometry, first_chunk + threadIdx.x % kSharers),
        first_(begin + Map::row()), end_(end) {}

  GPURT_INLINE void start_step(Product::TileA& tile, int step) {
    auto pixel = [&](int i) { return first_ + step * Shape::kDepth + i * Map::kRowStep; };
    const Words* from;
    if constexpr (GPURT_MASKED) {
      // The threads of a row of the tile have the same pixels, so each finds one window and passes it round.
      MaskedWindow own = MaskedWindow::of(x_, geometry_, pixel(threadIdx.x % kCount));
      if (pixel(threadIdx.x % kCount) >= end_) own.outside = ~0u;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        bool present = own.of_lane(lane_index() / kSharers * kSharers + i).locate(x_, geometry_, tap_, from);
        start(tile, i, from, present);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        bool present = Window::of(x_, geometry_, pixel(i)).locate(x_, geometry_, tap_, from);
        start(tile, i, from, present && pixel(i) < end_);
      }
    }
  }

 private:
  static constexpr int kSharers = Product::TileA::kRowChunks;
  static_assert(kSharers % kCount == 0 && kWarpSize % kSharers == 0 && Shape::kDepth >= Map::kRowStep);

  const Input& x_;
  const Geometry& geometry_;
  Tap tap_;
  u32 first_, end_;
};

// `partials` is indexed (split, filter, tap and channel), and `dy` (filter, pixel). `filters` and `padded_filters` are
// per group.
extern "C" __global__ void __launch_bounds__(Shape::kThreads, 1)
weight_gradient(float* partials, Input x, Matrix<const In> dy, Geometry geometry, int pixels, int splits, int groups,
                int filters, int padded_filters) {
  int height = x.depth * kPerChunk<In>;
  u32 down = ceil_div(height, Shape::kRows), across = ceil_div(filters, kFilters);
  u32 length = ceil_div(ceil_div(pixels, splits), Shape::kDepth) * Shape::kDepth;

  for (u64 item = blockIdx.x; item < u64(splits) * groups * across * down; item += gridDim.x) {
    u64 column_tile = item / down;
    u32 partial = column_tile / across, group = partial % groups;
    int row = (item - column_tile * down) * Shape::kRows, rows = smaller(height - row, Shape::kRows);
    int column = (column_tile - u64(partial) * across) * kFilters, columns = smaller(filters - column, kFilters);
    int begin = smaller<u64>(u64(partial / groups) * length, pixels), depth = smaller<u32>(pixels - begin, length);

    Input channels = x;
    channels.data += group * x.group_chunks.value;
    Product product(shared_memory<Product::Shared>());
    int loaded = smaller(padded_filters - column, kFilters);
    product.multiply(ceil_div(depth, Shape::kDepth), rows,
                     WindowLoader(channels, geometry, row / kPerChunk<In>, begin, begin + depth),
                     DyLoader(dy.from(group * padded_filters + column, begin), loaded, depth));
    Matrix<float> out = {partials + u64(partial) * filters * height, 1, height};
    product.store(out.from(row, column), rows, columns, [](float sum, int, int) { return sum; });
  }
}
