// conv3d on any device, as an implicit product: its rows are output pixels, its columns filters, and its k
// runs over the taps and then the channels. Blocks take the tiles in turn.
// gpurt/ops/conv3d/portable.py sets the GPURT_ macros, and keeps a launch below 2^31 pixels.
#include "conv3d/geometry.cuh"
#include "gpurt/tile/main_loop.cuh"

using namespace gpurt;

using In = GPURT_IN;
using Shape = Tiling<GPURT_TILING>;
using Product = BlockProduct<In, In, Shape, Major::k, Major::k, GPURT_TF32>;
using FilterLoader = MatrixLoader<Product::TileB, Shape::kThreads, true>;

// Where a row's first tap falls.
struct alignas(16) Origin {
  int at[3];
  u32 sample;
};

union Shared {
  Product::Shared product;
  struct {
    Product::Stage stages[Shape::kStages];
    Origin origins[Shape::kRows];
  } loop;
};
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

// Each group's channels are contiguous, and fill whole chunks.
struct Input {
  const Chunk<u32>* data;
  u32 strides[3], sample_stride;  // in chunks
  Divisor group_chunks;
  u32 depth;  // the product's k, in chunks
};

// A thread's chunks in one step all belong to one tap, each in another row.
class PixelLoader {
  using Tile = Product::TileA;
  using Share = ChunkShare<Tile, Shape::kThreads>;

 public:
  GPURT_INLINE PixelLoader(const Input& x, const Geometry& geometry, const Origin* origins, u32 group)
      : x_(x), geometry_(geometry), origins_(origins), first_(x.data + group * x.group_chunks.value) {}

  GPURT_INLINE void start_step(Tile& tile, int step) {
    if (Share::is_idle()) return;
    u32 tap = step * Tile::kRowChunks + threadIdx.x % Tile::kRowChunks;
    bool exists = tap < x_.depth;
    const Chunk<u32>* channel = first_ + x_.group_chunks.divide(tap);
    int shift[3];
#pragma unroll
    for (int a = 2; a >= 0; --a) shift[a] = geometry_.axes[a].taps.divide(tap) * geometry_.axes[a].dilation;

#pragma unroll
    for (int i = 0; i < Share::kCount; ++i) {
      Origin origin = origins_[Share::row() + i * Share::kRowStep];
      u64 offset = u64(origin.sample) * x_.sample_stride;
      bool present = exists;
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        int at = origin.at[a] + shift[a];
        present &= geometry_.axes[a].reach(at);
        offset += u64(u32(at)) * x_.strides[a];
      }
      if constexpr (kHasAsyncCopies) {
        copy_async(&Share::chunk(tile, i), channel + offset, present);
      } else {
        held_[i] = present ? channel[offset] : Chunk<u32>{};
      }
    }
  }

  GPURT_INLINE void finish(Tile& tile) {
    if constexpr (!kHasAsyncCopies) {
      if (Share::is_idle()) return;
#pragma unroll
      for (int i = 0; i < Share::kCount; ++i) Share::chunk(tile, i) = bit_cast<Chunk<In>>(held_[i]);
    }
  }

 private:
  const Input& x_;
  const Geometry& geometry_;
  const Origin* origins_;
  const Chunk<u32>* first_;
  Chunk<u32> held_[Share::kCount];
};

// Rows past the last pixel repeat it.
GPURT_INLINE void find_origins(Origin* origins, const Geometry& geometry, int first, int rows) {
  for (int row = threadIdx.x; row < Shape::kRows; row += Shape::kThreads) {
    Origin origin{{}, u32(first + smaller(row, rows - 1))};
#pragma unroll
    for (int a = 2; a >= 0; --a) origin.at[a] = geometry.axes[a].origin(geometry.axes[a].outputs.divide(origin.sample));
    origins[row] = origin;
  }
  __syncthreads();
}

// `filters` is for one group. `bias` has one row. It and `residual` may be null.
extern "C" __global__ void __launch_bounds__(Shape::kThreads, 1)
conv3d(Matrix<In> out, Input x, Matrix<const In> w, Matrix<const GPURT_BIAS> bias, Matrix<const In> residual,
       Geometry geometry, int pixels, int groups, int filters) {
  Shared& shared = shared_memory<Shared>();
  u32 in_group = ceil_div(filters, Shape::kColumns), across = groups * in_group;
  int k = x.depth * kPerChunk<In>;

  for (u64 item = blockIdx.x; item < u64(ceil_div(pixels, Shape::kRows)) * across; item += gridDim.x) {
    u32 down = item / across, place = item - u64(down) * across, group = place / in_group;
    int row = down * Shape::kRows, rows = smaller(pixels - row, Shape::kRows);
    int columns = smaller<int>(filters - place % in_group * Shape::kColumns, Shape::kColumns);
    int column = group * filters + place % in_group * Shape::kColumns;

    find_origins(shared.loop.origins, geometry, row, rows);
    Product product(shared.product);
    product.multiply(ceil_div(k, Shape::kDepth), rows, PixelLoader(x, geometry, shared.loop.origins, group),
                     FilterLoader(w.from(column, 0), columns, k));
    Matrix<const In> addend = residual.from(row, column);
    product.store(out.from(row, column), rows, columns, [&](float sum, int i, int j) {
      if (GPURT_HAS_BIAS && j < columns) sum += convert<float>(bias.at(0, column + j));
      if (GPURT_HAS_RESIDUAL && i < rows && j < columns) sum += convert<float>(addend.data[i * addend.row_stride + j]);
      return activate<Activation::GPURT_ACTIVATION>(sum);
    });
  }
}
