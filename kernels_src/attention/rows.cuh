// Tiles of q, k, v or dout in shared memory, and the two kinds of product that a warp computes with them.
#pragma once

#include "attention/sequence.cuh"
#include "gpurt/tile/atom.cuh"
#include "gpurt/vendor/register_fence.cuh"

using T = GPURT_IN;
using Mma = Atom<T, false>;

constexpr int kWarps = GPURT_WARPS, kThreads = kWarps * kWarpSize;
constexpr int kAtomsM = GPURT_ATOMS_M;  // a warp's atoms along the block's resident rows
constexpr int kSplitWarps = GPURT_SPLIT_WARPS;  // the warps that share the same rows, and split each step
constexpr int kBlockRows = kWarps / kSplitWarps * kAtomsM * 16, kStep = GPURT_STEP, kWarpStep = kStep / kSplitWarps;
constexpr int kPanelChunks = 8, kPanel = kPanelChunks * kPerChunk<T>;
constexpr int kUnrolledDepths = Mma::kDepth < 8 ? 1 : 32;  // plain steps are long

GPURT_INLINE int first_warp_row() { return warp_index() / kSplitWarps * kAtomsM * 16; }
GPURT_INLINE int first_warp_column() { return warp_index() % kSplitWarps * kWarpStep; }

// The rows of one sequence of an operand. Each is contiguous, and fills whole chunks.
template <bool kOfQueries>
struct Source {
  const Heads<const T>& heads;
  const Sequence& sequence;
  int features;

  GPURT_INLINE int end() const { return kOfQueries ? sequence.rows() : sequence.keys; }

  struct Row {
    const T* data;
    bool exists;
  };

  GPURT_INLINE Row row(int index) const {
    if constexpr (kOfQueries) {
      return {sequence.row_of(heads, sequence.query(index)), index < end()};
    } else if constexpr (kPaged) {
      Slot slot = sequence.slot_of(index);
      return {heads.row(slot.page, sequence.kv_head, slot.offset), slot.exists};
    } else {
      return {sequence.row_of_key(heads, index), index < end()};
    }
  }
};

GPURT_INLINE void start_copy(void* to, const void* from, bool present) {
  if constexpr (kHasAsyncCopies) {
    copy_async(to, from, present);
  } else {
    u32 words[4] = {};  // one by one, or clang would copy the chunk through scratch memory
    if (present) {
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = static_cast<const Chunk<u32>*>(from)->items[i];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) static_cast<Chunk<u32>*>(to)->items[i] = words[i];
  }
}

// A tile of rows, stored in panels of one cache line's features, so that the swizzle works for any head size.
template <int kRows, int kFeatures>
struct Rows {
  static constexpr int kPanels = ceil_div(kFeatures, kPanel);
  using ByFeature = OperandTile<T, kRows, kPanel, Major::k>;  // for a sum over the features
  using ByRow = OperandTile<T, kPanel, kRows, Major::mn>;     // the same memory, for one over the rows

  ByFeature panels[kPanels];

  GPURT_INLINE ByRow& by_row(int panel) { return reinterpret_cast<ByRow&>(panels[panel]); }

  // Rows and features that the source lacks are filled with zeros, whatever its memory holds.
  template <bool kOfQueries>
  GPURT_INLINE void start_load(const Source<kOfQueries>& source, int first_row, int first_feature = 0) {
    using Map = ThreadMap<ByFeature, kThreads>;
    if (Map::is_idle()) return;
    int feature = first_feature + Map::column();
    constexpr int kUnrolled = kHasAsyncCopies ? Map::kCount : 2;  // synchronous loads each hold registers
#pragma unroll kUnrolled
    for (int i = 0; i < Map::kCount; ++i) {
      auto row = source.row(first_row + Map::row() + i * Map::kRowStep);
      const T* from = row.data + feature;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        bool present = row.exists & (feature + panel * kPanel < source.features);
        start_copy(&Map::chunk(panels[panel], i), from + panel * kPanel, present);
      }
    }
  }
};

// A warp's accumulator: its resident rows by kColumns.
template <int kColumns>
struct Accumulator {
  static constexpr int kAtomsN = kColumns / 16, kOwnRows = kAtomsM * Mma::kOwnRows;

  float values[kAtomsM][kAtomsN][Mma::kAccs] = {};

  // Returns the block's row that is this lane's `own`-th row.
  static GPURT_INLINE int row(int own) {
    int i = 0;
    while (Mma::own_row(i) != own % Mma::kOwnRows) ++i;
    return first_warp_row() + own / Mma::kOwnRows * 16 + Mma::row(i);
  }

  // Calls visit(the lane's row index, column, value, the same element of each of `others`) for each of a lane's values.
  template <class Visit, class... Others>
  GPURT_INLINE void for_each(Visit visit, Others&... others) {
#pragma unroll
    for (int j = 0; j < kAtomsN; ++j) {
#pragma unroll
      for (int at = 0; at < kAtomsM * Mma::kAccs; ++at) {
        int down = at / Mma::kAccs, i = at % Mma::kAccs;
        visit(down * Mma::kOwnRows + Mma::own_row(i), j * 16 + Mma::column(i), values[down][j][i],
              others.values[down][j][i]...);
      }
    }
  }

  GPURT_INLINE void clear_row(int row) {
    for_each([&](int own, int, float& sum) { sum = own == row ? 0 : sum; });
  }

  // Writes the first `columns` of the lane's row `own`, times `factor`.
  template <class Out>
  GPURT_INLINE void store_row(int own, Out* to, i64 stride, int columns, float factor) const {
    register_fence(stride);  // Otherwise clang computes every column's offset before the main loop.
    bool in_pairs = stride == 1 && columns % 2 == 0 && u64(to) % sizeof(Vector<Out, 2>) == 0;
#pragma unroll
    for (int at = 0; at < kAtomsN * Mma::kAccs; at += 2) {
      int j = at / Mma::kAccs, i = at % Mma::kAccs, column = j * 16 + Mma::column(i);
      if (Mma::own_row(i) != own % Mma::kOwnRows || column >= columns) continue;
      const float* acc = values[own / Mma::kOwnRows][j] + i;
      Vector<Out, 2> pair = narrow_pair<Out>(acc[0] * factor, acc[1] * factor);
      if (in_pairs) {
        *reinterpret_cast<Vector<Out, 2>*>(to + column) = pair;
      } else {
        to[column * stride] = pair.items[0];
        if (column + 1 < columns) to[(column + 1) * stride] = pair.items[1];
      }
    }
  }
};

using Scores = Accumulator<kWarpStep>;

// Combines the values of the lanes that share a row.
template <class Combine>
GPURT_INLINE float reduce_row(float value, Combine combine) {
#pragma unroll
  for (int lanes = 1; lanes < Mma::kRowLanes; lanes *= 2) {
    value = combine(value, shuffle(value, lane_index() ^ lanes * Mma::kRowStep));
  }
  return value;
}

// scores += own * the transpose of others, as in S = Q K^T.
template <int kFeatures>
GPURT_INLINE void multiply_transposed(Scores& scores, Rows<kBlockRows, kFeatures>& own,
                                      Rows<kStep, kFeatures>& others) {
#pragma unroll kUnrolledDepths
  for (int k = 0; k < kFeatures; k += Mma::kDepth) {
    typename Mma::A a[kAtomsM];
#pragma unroll
    for (int i = 0; i < kAtomsM; ++i) a[i] = Mma::load_a(own.panels[k / kPanel], first_warp_row() + i * 16, k % kPanel);
#pragma unroll
    for (int j = 0; j < Scores::kAtomsN; ++j) {
      typename Mma::B b = Mma::load_b(others.panels[k / kPanel], first_warp_column() + j * 16, k % kPanel);
#pragma unroll
      for (int i = 0; i < kAtomsM; ++i) Mma::multiply(scores.values[i][j], a[i], b);
    }
  }
}

static_assert(kSplitWarps == 1 || Mma::kKeepsLayout);

// Shared memory through which scores become an A operand, on atoms whose accumulator has a different layout.
using ScoreStaging =
    OperandTile<T, Mma::kKeepsLayout ? 1 : kBlockRows, Mma::kKeepsLayout ? kPerChunk<T> : kStep, Major::k>;

// acc += weights * the features of `others` from `first` on, as in O += P V. Every warp of the block must call this.
template <int kColumns, int kFeatures, class AnyMma = Mma>
GPURT_INLINE void accumulate_weighted(Accumulator<kColumns>& acc, Scores& weights, Rows<kStep, kFeatures>& others,
                                      int first, ScoreStaging& staging) {
  if constexpr (!AnyMma::kKeepsLayout) {
    __syncthreads();
    weights.for_each([&](int own, int column, float weight) {
      staging.at(Scores::row(own), column) = convert<T>(weight);
    });
    __syncthreads();
  }
#pragma unroll kUnrolledDepths
  for (int k = 0; k < kWarpStep; k += Mma::kDepth) {
    typename Mma::A a[kAtomsM];
#pragma unroll
    for (int i = 0; i < kAtomsM; ++i) {
      if constexpr (AnyMma::kKeepsLayout) {
        a[i] = AnyMma::as_a(weights.values[i][k / 16]);
      } else {
        a[i] = Mma::load_a(staging, first_warp_row() + i * 16, k);
      }
    }
#pragma unroll
    for (int j = 0; j < kColumns / 16; ++j) {
      if (kFeatures % kColumns && first + j * 16 >= kFeatures) break;
      auto& panel = others.by_row(first / kPanel + j * 16 / kPanel);
      typename Mma::B b = Mma::load_b(panel, j * 16 % kPanel, first_warp_column() + k);
#pragma unroll
      for (int i = 0; i < kAtomsM; ++i) Mma::multiply(acc.values[i][j], a[i], b);
    }
  }
}
