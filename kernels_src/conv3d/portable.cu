// conv3d on any device, as an implicit GEMM: its rows are output pixels, its columns are filters, and its k runs over
// the taps and then the channels. Blocks stride over the tiles.
// gpurt/ops/conv3d/portable.py sets the GPURT_ macros, and keeps a launch below 2^31 pixels.
#include "conv3d/windows.cuh"

using Product = BlockProduct<In, GPURT_OUT, Shape, Major::k, Major::k, GPURT_TF32>;

constexpr int kStepChunks = Product::TileA::kRowChunks;
// A small tile in two stages hides latency behind other blocks, so its registers must leave room for them.
constexpr int kBlocks = kHasAsyncCopies && Shape::kStages == 2 && Shape::kRows * kFilters <= 128 * 32 ? 4 : 1;

using RowWindow = Select<GPURT_MASKED, MaskedWindow, Window>;

union Shared {
  Product::Shared product;
  struct {
    Product::Stage stages[Shape::kStages];
    RowWindow windows[Shape::kRows];
  } loop;
};
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

// A thread's chunks in one step all belong to one tap, each in another row.
class PixelLoader : public ChunkMover<Product::TileA, Shape::kRows, GPURT_CACHED> {
 public:
  GPURT_INLINE PixelLoader(const Input& x, const Geometry& geometry, const RowWindow* windows)
      : x_(x), geometry_(geometry), windows_(windows + Map::row() % Shape::kRows) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) kept_[i] = windows_[i * Map::kRowStep];
  }

  GPURT_INLINE void start_step(Product::TileA& tile, int step) {
    if (Map::is_idle()) return;
    Tap tap(x_, geometry_, step * kStepChunks + threadIdx.x % kStepChunks);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      RowWindow window = GPURT_MASKED ? kept_[i] : windows_[i * Map::kRowStep];  // keeping Windows would spill
      const Words* from;
      bool present = window.locate(x_, geometry_, tap, from);
      start(tile, i, from, present);
    }
  }

 private:
  const Input& x_;
  const Geometry& geometry_;
  const RowWindow* windows_;
  RowWindow kept_[kCount];
};

// Filters are dense and end on a chunk, so this needs none of MatrixLoader's edge handling.
class FilterLoader : public ChunkMover<Product::TileB, kFilters, false> {
 public:
  GPURT_INLINE FilterLoader(const Words* first, int filters, u32 depth)
      : first_(first + u64(Map::row()) * depth), filters_(filters - Map::row()), depth_(depth) {}

  GPURT_INLINE void start_step(Product::TileB& tile, int step) {
    if (Map::is_idle()) return;
    u32 chunk = step * kStepChunks + threadIdx.x % kStepChunks;
    int filters = chunk < depth_ ? filters_ : 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      start(tile, i, first_ + chunk + u64(i * Map::kRowStep) * depth_, i * Map::kRowStep < filters);
    }
  }

 private:
  const Words* first_;
  int filters_;
  u32 depth_;
};

// Rows past the last pixel repeat it.
GPURT_INLINE void find_windows(RowWindow* windows, const Input& x, const Geometry& geometry, int first, int rows) {
  for (int row = threadIdx.x; row < Shape::kRows; row += Shape::kThreads) {
    windows[row] = RowWindow::of(x, geometry, first + smaller(row, rows - 1));
  }
  __syncthreads();
}

// `w` is dense. `filters` is for one group. `bias` has one row. It and `residual` may be null.
extern "C" __global__ void __launch_bounds__(Shape::kThreads, kBlocks)
conv3d(Matrix<GPURT_OUT> out, Input x, const Words* w, Matrix<const GPURT_BIAS> bias, Matrix<const In> residual,
       Geometry geometry, int pixels, int groups, int filters) {
  Shared& shared = shared_memory<Shared>();
  u32 in_group = ceil_div(filters, kFilters), across = groups * in_group;

  for (u64 item = blockIdx.x; item < u64(ceil_div(pixels, Shape::kRows)) * across; item += gridDim.x) {
    u32 down = item / across, place = item - u64(down) * across, group = place / in_group;
    int row = down * Shape::kRows, rows = smaller(pixels - row, Shape::kRows);
    int columns = smaller<int>(filters - place % in_group * kFilters, kFilters);
    int column = group * filters + place % in_group * kFilters;

    Input channels = x;
    channels.data += group * x.group_chunks.value;
    find_windows(shared.loop.windows, channels, geometry, row, rows);
    Product product(shared.product);
    product.multiply(ceil_div(x.depth, kStepChunks), rows, PixelLoader(channels, geometry, shared.loop.windows),
                     FilterLoader(w + u64(column) * x.depth, columns, x.depth));
    Matrix<const GPURT_BIAS> biases = bias.from(0, column);
    Matrix<const In> addend = residual.from(row, column);
    product.store(out.from(row, column), rows, columns, [&](float sum, int i, int j) {
      if (GPURT_HAS_BIAS) sum += convert<float>(biases.at(0, smaller(j, columns - 1)));  // a test of j would spill
      if (GPURT_HAS_RESIDUAL && i < rows && j < columns) sum += convert<float>(addend.data[i * addend.row_stride + j]);
      return activate<Activation::GPURT_ACTIVATION>(sum);
    });
  }
}
