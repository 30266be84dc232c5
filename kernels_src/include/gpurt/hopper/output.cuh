// The epilogue's usual sink. It stores subtiles to global memory, by TMA wherever a tensor map can address them.
#pragma once

#include "gpurt/hopper/epilogue.cuh"
#include "gpurt/matrix.cuh"

namespace gpurt::hopper {

template <class Out>
struct Output {
  Batch<Out> matrices;
  int columns;
  int has_map;
};

// How a tensor map views the output. TMA clips only at a tensor's edge.
enum class View {
  matrices,  // (column, row, matrix), for output tiles that fill their last subtile or end with their matrix
  // (column, row within a window, window), where window w is one subtile's worth of rows, starting at row w. A partial
  // subtile is stored at the end of the window that ends with its last valid row, so that TMA clips its other rows.
  windows,
};

template <class Subtile_, View kView>
class OutputSink {
 public:
  using Subtile = Subtile_;
  using Out = typename Subtile::Out;
  using Subtiles = Subtile[kConsumers][2];

  GPURT_INLINE OutputSink(Subtiles& subtiles, const Output<Out>& output, const TensorMap& map, int warpgroup)
      : subtiles_(subtiles), output_(output), map_(map), warpgroup_(warpgroup) {}

  template <class Word>
  GPURT_INLINE void send(OutputTile out_tile, Word word) {
    Subtile& subtile = subtiles_[warpgroup_][next_];
    next_ ^= 1;
    if (is_issuer()) tma_store_wait<1>();
    sync_warpgroup(warpgroup_);
    subtile.write(word);
    fence_proxy_async();
    sync_warpgroup(warpgroup_);

    int unused = Subtile::kRows - out_tile.rows;
    int y = kView == View::windows ? unused : out_tile.row;
    int z = kView == View::windows ? out_tile.row - unused : out_tile.matrix;
    if (!output_.has_map || z < 0) {
      store_by_threads(subtile, out_tile);
    } else if (is_issuer()) {
#pragma unroll
      for (int i = 0; i < kWgmmaM / Subtile::kBoxColumns; ++i) {
        tma_store(map_, {out_tile.column + i * Subtile::kBoxColumns, y, z}, &subtile.boxes[i]);
      }
    }
    if (is_issuer()) tma_store_commit();  // even an empty group, since tma_store_wait counts one per subtile
    __syncwarp();
  }

  // Shared memory must outlive the stores that read it.
  GPURT_INLINE void drain() {
    if (is_issuer()) tma_store_wait<0>();
  }

 private:
  static GPURT_INLINE int thread() { return threadIdx.x % kWarpgroupThreads; }
  static GPURT_INLINE bool is_issuer() { return thread() == 0; }

  GPURT_INLINE void store_by_threads(Subtile& subtile, OutputTile out_tile) {
    int column = thread() % kWgmmaM;
    if (out_tile.column + column >= output_.columns) return;
    Matrix<Out> target = output_.matrices.from(out_tile.matrix, out_tile.row, out_tile.column + column);
#pragma unroll 1
    for (int row = thread() / kWgmmaM; row < out_tile.rows; row += kWarpgroupThreads / kWgmmaM) {
      target.at(row, 0) = subtile.chunk_at(row, column).items[column % kPerChunk<Out>];
    }
  }

  Subtiles& subtiles_;
  const Output<Out>& output_;
  const TensorMap& map_;
  int warpgroup_, next_ = 0;
};

}  // namespace gpurt::hopper
