// The usual sink of an epilogue: slabs go to global memory, by TMA where it can reach.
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
  matrices,  // (column, row, matrix), for patches that end with a slab or with their matrix
  // (column, row within a window, window), where window w is a slab's worth of rows from row w. A slab is
  // stored at the far end of the window that ends where its rows do, and the rest of it falls outside.
  windows,
};

template <class Slab_, View kView>
class OutputSink {
 public:
  using Slab = Slab_;
  using Out = typename Slab::Out;
  using Slabs = Slab[kConsumers][2];

  GPURT_INLINE OutputSink(Slabs& slabs, const Output<Out>& output, const TensorMap& map, int warpgroup)
      : slabs_(slabs), output_(output), map_(map), warpgroup_(warpgroup) {}

  template <class Word>
  GPURT_INLINE void send(Patch patch, Word word) {
    Slab& slab = slabs_[warpgroup_][next_];
    next_ ^= 1;
    if (is_issuer()) wait_for_stores<1>();
    sync_warpgroup(warpgroup_);
    slab.write(word);
    fence_for_async_reads();
    sync_warpgroup(warpgroup_);

    int unused = Slab::kRows - patch.rows;
    int y = kView == View::windows ? unused : patch.row, z = kView == View::windows ? patch.row - unused : patch.matrix;
    if (!output_.has_map || z < 0) {
      store_by_threads(slab, patch);
    } else if (is_issuer()) {
#pragma unroll
      for (int i = 0; i < kWgmmaM / Slab::kBoxColumns; ++i) {
        store_box(map_, {patch.column + i * Slab::kBoxColumns, y, z}, &slab.boxes[i]);
      }
    }
    if (is_issuer()) commit_stores();  // even of nothing: wait_for_stores counts slabs
    __syncwarp();
  }

  // Shared memory must outlive the stores that read it.
  GPURT_INLINE void drain() {
    if (is_issuer()) wait_for_stores<0>();
  }

 private:
  static GPURT_INLINE int thread() { return threadIdx.x % kWarpgroupThreads; }
  static GPURT_INLINE bool is_issuer() { return thread() == 0; }

  GPURT_INLINE void store_by_threads(Slab& slab, Patch patch) {
    int column = thread() % kWgmmaM;
    if (patch.column + column >= output_.columns) return;
    Matrix<Out> target = output_.matrices.from(patch.matrix, patch.row, patch.column + column);
#pragma unroll 1
    for (int row = thread() / kWgmmaM; row < patch.rows; row += kWarpgroupThreads / kWgmmaM) {
      target.at(row, 0) = slab.chunk_at(row, column).items[column % kPerChunk<Out>];
    }
  }

  Slabs& slabs_;
  const Output<Out>& output_;
  const TensorMap& map_;
  int warpgroup_, next_ = 0;
};

}  // namespace gpurt::hopper
