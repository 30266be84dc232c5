// Rows of q, k, v or dout in shared memory, and a warp's two products with them.
#pragma once

#include "attention/problem.cuh"
#include "gpurt/tile/atom.cuh"

using T = GPURT_IN;
using Unit = Atom<T, false>;

constexpr int kWarps = GPURT_WARPS, kThreads = kWarps * kWarpSize;
constexpr int kDown = GPURT_DOWN;  // a warp's atoms, down its block's own rows
constexpr int kTeam = GPURT_TEAM;  // the warps that have the same rows, and each a part of every step
constexpr int kOwn = kWarps / kTeam * kDown * 16, kStep = GPURT_STEP, kPart = kStep / kTeam;
constexpr int kPanelChunks = 8, kPanel = kPanelChunks * kPerChunk<T>;
constexpr int kUnrolledDepths = Unit::kDepth < 8 ? 1 : 32;  // plain steps are long

GPURT_INLINE int first_own_row() { return warp_index() / kTeam * kDown * 16; }
GPURT_INLINE int first_of_part() { return warp_index() % kTeam * kPart; }

// The rows of one sequence of an operand. Each is contiguous, and fills whole chunks.
template <bool kOfQueries>
struct Source {
  const Heads<const T>& heads;
  const Sequence& sequence;
  int features;

  GPURT_INLINE int end() const { return kOfQueries ? sequence.rows() : sequence.keys; }
  GPURT_INLINE const T* row(int index) const {
    return sequence.row_of(heads, kOfQueries ? sequence.query(index) : Query{sequence.kv_head, index});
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

// In panels of one cache line's features, so that any head size keeps the swizzle.
template <int kRows, int kFeatures>
struct Rows {
  static constexpr int kPanels = ceil_div(kFeatures, kPanel);
  using ByFeature = OperandTile<T, kRows, kPanel, Major::k>;  // for a sum over the features
  using ByRow = OperandTile<T, kPanel, kRows, Major::mn>;     // the same memory, for one over the rows

  ByFeature panels[kPanels];

  GPURT_INLINE ByRow& by_row(int panel) { return reinterpret_cast<ByRow&>(panels[panel]); }

  // What lies past the source's end becomes zero, whatever its memory holds.
  template <bool kOfQueries>
  GPURT_INLINE void start_load(const Source<kOfQueries>& source, int first_row, int first_feature = 0) {
    using Share = ChunkShare<ByFeature, kThreads>;
    if (Share::is_idle()) return;
    int feature = first_feature + Share::column();
    constexpr int kUnrolled = kHasAsyncCopies ? Share::kCount : 2;  // other loads wait in registers
#pragma unroll kUnrolled
    for (int i = 0; i < Share::kCount; ++i) {
      int row = first_row + Share::row() + i * Share::kRowStep;
      const T* from = source.row(row) + feature;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        bool present = (row < source.end()) & (feature + panel * kPanel < source.features);
        start_copy(&Share::chunk(panels[panel], i), from + panel * kPanel, present);
      }
    }
  }
};

// A warp's sums for its rows, by kColumns.
template <int kColumns>
struct Sums {
  static constexpr int kAcross = kColumns / 16, kOwnRows = kDown * Unit::kOwnRows;

  float values[kDown][kAcross][Unit::kSums] = {};

  // The block's row that is a lane's `own`-th.
  static GPURT_INLINE int row(int own) {
    int i = 0;
    while (Unit::own_row(i) != own % Unit::kOwnRows) ++i;
    return first_own_row() + own / Unit::kOwnRows * 16 + Unit::row(i);
  }

  // Calls visit(which of the lane's rows, column, the sum, and that of each other in the same place).
  template <class Visit, class... Others>
  GPURT_INLINE void for_each(Visit visit, Others&... others) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
#pragma unroll
      for (int at = 0; at < kDown * Unit::kSums; ++at) {
        int down = at / Unit::kSums, i = at % Unit::kSums;
        visit(down * Unit::kOwnRows + Unit::own_row(i), j * 16 + Unit::column(i), values[down][j][i],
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
    bool in_pairs = stride == 1 && columns % 2 == 0 && u64(to) % sizeof(Vector<Out, 2>) == 0;
#pragma unroll
    for (int at = 0; at < kAcross * Unit::kSums; at += 2) {
      int j = at / Unit::kSums, i = at % Unit::kSums, column = j * 16 + Unit::column(i);
      if (Unit::own_row(i) != own % Unit::kOwnRows || column >= columns) continue;
      const float* sums = values[own / Unit::kOwnRows][j] + i;
      Vector<Out, 2> pair = narrow_pair<Out>(sums[0] * factor, sums[1] * factor);
      if (in_pairs) {
        *reinterpret_cast<Vector<Out, 2>*>(to + column) = pair;
      } else {
        to[column * stride] = pair.items[0];
        if (column + 1 < columns) to[(column + 1) * stride] = pair.items[1];
      }
    }
  }
};

using Scores = Sums<kPart>;

// Combines the values of the lanes that share a row.
template <class Combine>
GPURT_INLINE float across_row(float value, Combine combine) {
#pragma unroll
  for (int lanes = 1; lanes < Unit::kRowLanes; lanes *= 2) {
    value = combine(value, shuffle(value, lane_index() ^ lanes * Unit::kRowStep));
  }
  return value;
}

// scores += own * the transpose of others.
template <int kFeatures>
GPURT_INLINE void compare(Scores& scores, Rows<kOwn, kFeatures>& own, Rows<kStep, kFeatures>& others) {
#pragma unroll kUnrolledDepths
  for (int k = 0; k < kFeatures; k += Unit::kDepth) {
    typename Unit::A a[kDown];
#pragma unroll
    for (int i = 0; i < kDown; ++i) a[i] = Unit::load_a(own.panels[k / kPanel], first_own_row() + i * 16, k % kPanel);
#pragma unroll
    for (int j = 0; j < Scores::kAcross; ++j) {
      typename Unit::B b = Unit::load_b(others.panels[k / kPanel], first_of_part() + j * 16, k % kPanel);
#pragma unroll
      for (int i = 0; i < kDown; ++i) Unit::multiply(scores.values[i][j], a[i], b);
    }
  }
}

static_assert(kTeam == 1 || Unit::kKeepsLayout);

// Where scores change lanes to become an operand, if they must.
using Handover = OperandTile<T, Unit::kKeepsLayout ? 1 : kOwn, Unit::kKeepsLayout ? kPerChunk<T> : kStep, Major::k>;

// totals += weights * some features of others, from `first` on. Every warp of the block takes part.
template <int kColumns, int kFeatures, class AnyUnit = Unit>
GPURT_INLINE void mix(Sums<kColumns>& totals, Scores& weights, Rows<kStep, kFeatures>& others, int first,
                      Handover& handover) {
  if constexpr (!AnyUnit::kKeepsLayout) {
    __syncthreads();
    weights.for_each([&](int own, int column, float weight) {
      handover.at(Scores::row(own), column) = convert<T>(weight);
    });
    __syncthreads();
  }
#pragma unroll kUnrolledDepths
  for (int k = 0; k < kPart; k += Unit::kDepth) {
    typename Unit::A a[kDown];
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      if constexpr (AnyUnit::kKeepsLayout) {
        a[i] = AnyUnit::as_a(weights.values[i][k / 16]);
      } else {
        a[i] = Unit::load_a(handover, first_own_row() + i * 16, k);
      }
    }
#pragma unroll
    for (int j = 0; j < kColumns / 16; ++j) {
      if (kFeatures % kColumns && first + j * 16 >= kFeatures) break;
      auto& panel = others.by_row(first / kPanel + j * 16 / kPanel);
      typename Unit::B b = Unit::load_b(panel, j * 16 % kPanel, first_of_part() + k);
#pragma unroll
      for (int i = 0; i < kDown; ++i) Unit::multiply(totals.values[i][j], a[i], b);
    }
  }
}
