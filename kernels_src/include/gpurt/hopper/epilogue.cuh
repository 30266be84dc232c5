// Writes a warpgroup's sums to the output, transposed: wgmma's N becomes the rows.
#pragma once

#include "gpurt/hopper/wgmma.cuh"
#include "gpurt/matrix.cuh"

namespace gpurt::hopper {

constexpr int kBufferBytes = 8 << 10;

template <class Out>
struct Output {
  Matrix<Out> matrix;
  int columns;
  int has_windows;  // whether TMA can store to it; see Epilogue
};

// The part of the output that one warpgroup's sums cover: kWgmmaM columns of some rows.
struct Patch {
  int row, rows, column;
};

// The sums go through two buffers of shared memory, a few rows at a time, and leave by TMA.
//
// TMA clips only at a tensor's edge, and a patch may end anywhere. So `windows` views the output as
// (column, row within a window, window), where window w is rows w to w + kRows. A buffer is stored
// at the far end of the window that ends where its rows do, and the rest of it falls outside.
template <class Out, int kWidth>
class Epilogue {
  static constexpr int kRows = kBufferBytes / (kWgmmaM * sizeof(Out));
  static constexpr int kBoxColumns = kSwizzleBytes / sizeof(Out);

  struct Buffer {
    Box<kRows> boxes[kWgmmaM / kBoxColumns];

    GPURT_INLINE Chunk<Out>& chunk_at(int row, int column) {
      return *static_cast<Chunk<Out>*>(boxes[column / kBoxColumns].chunk(row, column % kBoxColumns / kPerChunk<Out>));
    }
  };

 public:
  using Buffers = Buffer[2];

  GPURT_INLINE Epilogue(Buffers& buffers, const Output<Out>& output, const TensorMap& windows, int warpgroup)
      : buffers_(buffers), output_(output), windows_(windows), warpgroup_(warpgroup) {}

  // finish(sum, i) gives the value to store for a sum in column Sums::m(i).
  template <class Finish>
  GPURT_INLINE void store(Patch patch, const Sums& sums, Finish finish) {
#pragma unroll
    for (int first = 0; first < kWidth; first += kRows) {
      if (first >= patch.rows) break;
      Buffer& buffer = buffers_[next_];
      next_ ^= 1;
      if (is_issuer()) wait_for_stores<1>();
      sync_warpgroup(warpgroup_);
#pragma unroll
      for (int row = 0; row < kRows && first + row < kWidth; row += 16) {
        stage_16_rows(buffer, row, [&](int i) { return finish(sums.values[(first + row) / 2 + i], i); });
      }
      fence_for_store();
      sync_warpgroup(warpgroup_);
      send(buffer, {patch.row + first, smaller(patch.rows - first, kRows), patch.column});
    }
  }

  // Shared memory must outlive the stores that read it.
  GPURT_INLINE void drain() {
    if (is_issuer()) wait_for_stores<0>();
  }

 private:
  static GPURT_INLINE int thread() { return threadIdx.x % kWarpgroupThreads; }
  static GPURT_INLINE bool is_issuer() { return thread() == 0; }

  template <class Value>
  static GPURT_INLINE void stage_16_rows(Buffer& buffer, int row, Value value) {
    if constexpr (sizeof(Out) == 4) {
#pragma unroll
      for (int i = 0; i < 8; ++i) buffer.chunk_at(row + Sums::n(i), Sums::m(i)).items[Sums::m(i) % 4] = value(i);
    } else {
      u32 blocks[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) blocks[i] = bit_cast<u32>(round_pair<Out>(value(2 * i), value(2 * i + 1)));
      u32 lane = lane_index();  // eight lanes name the rows of each 8 x 8 block
      void* mine = buffer.boxes[0].chunk(lane / 16 * 8 + lane % 8, warp_in_warpgroup() * 2 + lane / 8 % 2);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   :: "r"(shared_address(mine) + row * kSwizzleBytes),
                      "r"(blocks[0]), "r"(blocks[1]), "r"(blocks[2]), "r"(blocks[3])
                   : "memory");
    }
  }

  GPURT_INLINE void send(Buffer& buffer, Patch patch) {
    int unused = kRows - patch.rows, window = patch.row - unused;
    if (!output_.has_windows || window < 0) {
      send_by_threads(buffer, patch);
    } else if (is_issuer()) {
#pragma unroll
      for (int i = 0; i < kWgmmaM / kBoxColumns; ++i) {
        store_box(windows_, {patch.column + i * kBoxColumns, unused, window}, &buffer.boxes[i]);
      }
    }
    if (is_issuer()) commit_stores();  // even of nothing: wait_for_stores counts buffers
    __syncwarp();
  }

  GPURT_INLINE void send_by_threads(Buffer& buffer, Patch patch) {
    int column = thread() % kWgmmaM;
    if (patch.column + column >= output_.columns) return;
#pragma unroll 1
    for (int row = thread() / kWgmmaM; row < patch.rows; row += kWarpgroupThreads / kWgmmaM) {
      Out value = buffer.chunk_at(row, column).items[column % kPerChunk<Out>];
      output_.matrix.at(patch.row + row, patch.column + column) = value;
    }
  }

  Buffers& buffers_;
  const Output<Out>& output_;
  const TensorMap& windows_;
  int warpgroup_, next_ = 0;
};

}  // namespace gpurt::hopper
