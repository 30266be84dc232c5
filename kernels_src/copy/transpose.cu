// A transposing copy: the first axis is the target's fastest, and the second is the source's. A block transposes one
// tile of those two axes in shared memory, so that both its reads and its writes are contiguous.
//
// Each array moves in runs, which are whole chunks if it is contiguous and aligned, and otherwise single elements. The
// shared tile has the order and the type of one array, the straight side, which accesses the tile a run at a time. The
// other array, the crossing side, accesses the tile and converts one element at a time.
#include "gpurt/elementwise.cuh"

using namespace gpurt;

using To = GPURT_TO;
using From = GPURT_SOURCE;

GPURT_CONSTEXPR u32 tile_extent(int axis) { return axis ? GPURT_HEIGHT : GPURT_WIDTH; }
GPURT_CONSTEXPR u32 run_along(int axis) { return axis ? GPURT_SOURCE_RUN : GPURT_TO_RUN; }

constexpr int kStraightAxis = GPURT_STRAIGHT_AXIS;
constexpr u32 kElements = GPURT_WIDTH * GPURT_HEIGHT, kBankBytes = 4, kLineBytes = 128;
using Held = Select<kStraightAxis == 0, To, From>;

// Neighbouring threads of the crossing side are kStep units apart, which would cause kConflictWays-way bank conflicts.
// So the tile is swizzled: each time the threads wrap round to the same banks, a line's units are permuted differently.
struct SharedTile {
  static constexpr u32 kUnitBytes =
      run_along(0) * run_along(1) > 1 ? kChunkBytes : larger<u32>(kBankBytes, sizeof(Held));
  static constexpr u32 kRowBytes = tile_extent(kStraightAxis) * sizeof(Held);
  static constexpr u32 kStep = larger(run_along(1 - kStraightAxis) * kRowBytes / kUnitBytes, 1u);
  static constexpr u32 kConflictWays = smaller(kStep & (0 - kStep), kLineBytes / kUnitBytes);
  static constexpr u32 kRoundBytes = kStep / kConflictWays * kLineBytes;

  alignas(kChunkBytes) u8 bytes[kElements * sizeof(Held)];

  static GPURT_INLINE u32 swizzled(u32 index) {
    u32 byte = index * sizeof(Held);
    return byte ^ byte / kRoundBytes % kConflictWays * kUnitBytes;
  }

  GPURT_INLINE Held& at(u32 index) { return reinterpret_cast<Held&>(bytes[swizzled(index)]); }

  // Equals at(own + common) if the tile's extents are powers of two and the two share no bits. Most of a constant
  // `common` then folds into the instruction's offset.
  GPURT_INLINE Held& at(u32 own, u32 common) {
    u32 within = swizzled(common) % kLineBytes, lines = swizzled(common) - within;
    return reinterpret_cast<Held&>((bytes + lines)[swizzled(own) ^ within]);
  }
};

struct Place {
  u32 row, column;
};

// One array's part of the tile, as rows along its fastest axis. Each thread moves one run in each of kIters iterations.
template <class T, int kAxis>
class Side {
 public:
  static constexpr u32 kRun = run_along(kAxis), kColumns = tile_extent(kAxis), kRows = tile_extent(1 - kAxis);
  static constexpr u32 kRuns = kElements / kRun, kIters = ceil_div(kRuns, kElementwiseThreads);
  static constexpr bool kStraight = kAxis == kStraightAxis;
  static constexpr bool kPacked = kColumns % kRun != 0;  // short rows with no gaps, so runs span several
  static_assert(kStraight || !kPacked);

  GPURT_INLINE Side(const Shape& shape, const Strided<T>& array, const Position& origin)
      : first_(array.at(origin)),
        row_stride_(kPacked ? kColumns : array.strides[1 - kAxis]),
        column_stride_(kRun > 1 ? 1 : array.strides[kAxis]),
        rows_(smaller<i64>(shape.extents[1 - kAxis] - origin.on[1 - kAxis], kRows)),
        columns_(smaller<i64>(shape.extents[kAxis] - origin.on[kAxis], kColumns)) {}

  static GPURT_INLINE bool has(u32 iter) {
    return (iter + 1) * kElementwiseThreads <= kRuns || iter * kElementwiseThreads + threadIdx.x < kRuns;
  }

  // Returns the i-th element of this iteration's run.
  static GPURT_INLINE Held& in(SharedTile& tile, u32 iter, u32 i) {
    if (kElements & (kElements - 1)) return tile.at(index(iter * kElementwiseThreads + threadIdx.x, i));
    return tile.at(index(threadIdx.x, 0), index(iter * kElementwiseThreads, i));
  }

  // Calls visit(iter, address, whether the whole run is inside the array).
  template <class Visit>
  GPURT_INLINE void for_runs(Visit visit) const {
    T* common = first_;  // advanced by addition, since strides recur and multiplying would take most of the time
#pragma unroll
    for (u32 iter = 0; iter < kIters; ++iter) {
      if (has(iter)) visit(iter, common + offset(own_part(iter)), inside(iter) >= int(kRun));
      Place now = common_part(iter), next = common_part(iter + 1);
      common += int(next.row - now.row) * row_stride_ + int(next.column - now.column) * column_stride_;
    }
  }

  // Calls visit(element in the array, element in the tile) for the runs that are only partly inside the array.
  template <class Visit>
  GPURT_INLINE void for_cut_runs(SharedTile& tile, Visit visit) const {
    u32 iters = (kPacked ? rows_ * kColumns : columns_) % kRun ? kIters : 0;
#pragma unroll 1
    for (u32 iter = 0; iter < iters; ++iter) {
      if (inside(iter) >= int(kRun)) continue;
#pragma unroll 1
      for (int i = 0; i < inside(iter); ++i) visit(first_[offset(own_part(iter)) + i], in(tile, iter, i));
    }
  }

 private:
  // The crossing side's chunks go down the rows one cache line at a time, so that a warp uses every bank.
  static GPURT_INLINE Place place(u32 number) {
    if constexpr (kStraight) {
      return {number * kRun / kColumns, number * kRun % kColumns};
    } else {
      constexpr u32 kRunsAcross =
          smaller<u32>(kColumns / kRun, kRun > 1 ? kLineBytes / kChunkBytes : kElementwiseThreads);
      return {number / kRunsAcross % kRows, (number / kRunsAcross / kRows * kRunsAcross + number % kRunsAcross) * kRun};
    }
  }

  static GPURT_INLINE u32 index(u32 number, u32 i) {
    return kStraight ? number * kRun + i : (place(number).column + i) * kRows + place(number).row;
  }

  // A run's place is the sum of these two parts. Single elements take many iterations, but the step between iterations
  // is the same for every thread.
  static GPURT_INLINE Place own_part(u32 iter) {
    return place(threadIdx.x + (kRun > 1 ? iter * kElementwiseThreads : 0));
  }
  static GPURT_INLINE Place common_part(u32 iter) { return place(kRun > 1 ? 0 : iter * kElementwiseThreads); }

  GPURT_INLINE i64 offset(Place at) const { return at.row * row_stride_ + at.column * column_stride_; }

  // How many adjacent elements, from this run's first, are inside the array.
  GPURT_INLINE int inside(u32 iter) const {
    Place own = own_part(iter), common = common_part(iter);
    int rows = rows_ - int(own.row), columns = columns_ - int(own.column);
    if (kPacked) return rows * int(kColumns) - int(own.column);
    return rows > int(common.row) ? columns - int(common.column) : 0;
  }

  T* first_;
  i64 row_stride_, column_stride_;
  int rows_, columns_;
};

using Source = Side<const From, 1>;
using Target = Side<To, 0>;

GPURT_INLINE void load(SharedTile& tile, const Source& source) {
  using Values = Vector<From, Source::kRun>;
  // Load as words, or the compiler would give each small element a register while the loads are in flight.
  using Words = Select<sizeof(Values) == kChunkBytes, Chunk<u32>, Values>;
  Words runs[Source::kIters] = {};
  source.for_runs([&](u32 iter, const From* address, bool whole) GPURT_INLINED {
    if (whole) runs[iter] = *reinterpret_cast<const Words*>(address);
  });
#pragma unroll
  for (u32 iter = 0; iter < Source::kIters; ++iter) {
    if (!Source::has(iter)) break;
    if constexpr (Source::kStraight) {
      Words run;  // copied a word at a time, or AMD's compiler leaves `runs` in memory
#pragma unroll
      for (u32 i = 0; i < sizeof(run) / sizeof(run.items[0]); ++i) run.items[i] = runs[iter].items[i];
      reinterpret_cast<Words&>(Source::in(tile, iter, 0)) = run;
    } else {
      Values run = bit_cast<Values>(runs[iter]);
#pragma unroll
      for (u32 i = 0; i < Source::kRun; ++i) Source::in(tile, iter, i) = convert<Held>(run.items[i]);
    }
  }
  source.for_cut_runs(tile, [](From element, Held& held) { held = convert<Held>(element); });
}

GPURT_INLINE void store(SharedTile& tile, const Target& target) {
  using Values = Vector<To, Target::kRun>;
  target.for_runs([&](u32 iter, To* address, bool whole) GPURT_INLINED {
    Values run;
    if constexpr (Target::kStraight) {
      run = reinterpret_cast<Values&>(Target::in(tile, iter, 0));
    } else {
#pragma unroll
      for (u32 i = 0; i < Target::kRun; ++i) run.items[i] = convert<To>(Target::in(tile, iter, i));
    }
    if (whole) *reinterpret_cast<Values*>(address) = run;
  });
  target.for_cut_runs(tile, [](To& element, Held held) { element = convert<To>(held); });
}

// Blocks go along the axis with fewer tiles first, so that blocks that run together cover that axis completely.
GPURT_INLINE Position origin_of_tile(const Shape& shape) {
  u32 across = (u64(shape.extents[0]) + GPURT_WIDTH - 1) / GPURT_WIDTH;
  u32 down = (u64(shape.extents[1]) + GPURT_HEIGHT - 1) / GPURT_HEIGHT;
  Position origin = shape.locate(blockIdx.x, smaller(across, down), larger(across, down));
  i64 sooner = origin.on[0], later = origin.on[1];
  origin.on[0] = (across <= down ? sooner : later) * GPURT_WIDTH;
  origin.on[1] = (across <= down ? later : sooner) * GPURT_HEIGHT;
  return origin;
}

// Asking for only four resident blocks stops the compiler from delaying loads to save registers.
extern "C" __global__ void __launch_bounds__(kElementwiseThreads, 4)
    transpose(Shape shape, Strided<To> to, Strided<const From> from) {
  __shared__ SharedTile tile;
  Position origin = origin_of_tile(shape);
  load(tile, Source(shape, from, origin));
  __syncthreads();
  store(tile, Target(shape, to, origin));
}
