// A copy whose first axis is the target's fastest, and whose second is the source's. A block turns one
// tile of those two axes round in shared memory, so that both its reads and its writes are contiguous.
//
// Each array moves in runs of a whole chunk where it is contiguous and aligned, and otherwise of one element.
// The shared tile has the order and the type of one of them, the straight side, which moves a run at a time
// there too. The other, the crossing side, moves and converts an element at a time.
#include "gpurt/elementwise.cuh"

using namespace gpurt;

using To = GPURT_TO;
using From = GPURT_SOURCE;

GPURT_CONSTEXPR u32 tile_extent(int axis) { return axis ? GPURT_HEIGHT : GPURT_WIDTH; }
GPURT_CONSTEXPR u32 run_along(int axis) { return axis ? GPURT_SOURCE_RUN : GPURT_TO_RUN; }

constexpr int kStraightAxis = GPURT_STRAIGHT_AXIS;
constexpr u32 kElements = GPURT_WIDTH * GPURT_HEIGHT, kBankBytes = 4, kLineBytes = 128;
using Held = Select<kStraightAxis == 0, To, From>;

// Neighbouring threads of the crossing side are kStep units apart, and so would crowd onto 1 / kCrowd of the
// banks. Each time that they come round to the same banks, the units of a line are permuted another way.
struct SharedTile {
  static constexpr u32 kUnitBytes =
      run_along(0) * run_along(1) > 1 ? kChunkBytes : larger<u32>(kBankBytes, sizeof(Held));
  static constexpr u32 kRowBytes = tile_extent(kStraightAxis) * sizeof(Held);
  static constexpr u32 kStep = larger(run_along(1 - kStraightAxis) * kRowBytes / kUnitBytes, 1u);
  static constexpr u32 kCrowd = smaller(kStep & (0 - kStep), kLineBytes / kUnitBytes);
  static constexpr u32 kRoundBytes = kStep / kCrowd * kLineBytes;

  alignas(kChunkBytes) u8 bytes[kElements * sizeof(Held)];

  static GPURT_INLINE u32 swizzled(u32 index) {
    u32 byte = index * sizeof(Held);
    return byte ^ byte / kRoundBytes % kCrowd * kUnitBytes;
  }

  GPURT_INLINE Held& at(u32 index) { return reinterpret_cast<Held&>(bytes[swizzled(index)]); }

  // at(own + common) in a tile of powers of two, where they share no bits. Most of a constant folds into the access.
  GPURT_INLINE Held& at(u32 own, u32 common) {
    u32 within = swizzled(common) % kLineBytes, lines = swizzled(common) - within;
    return reinterpret_cast<Held&>((bytes + lines)[swizzled(own) ^ within]);
  }
};

struct Place {
  u32 row, column;
};

// One array's part of the tile, as rows along its fastest axis. Each thread moves one run in each of kTurns.
template <class T, int kAxis>
class Side {
 public:
  static constexpr u32 kRun = run_along(kAxis), kColumns = tile_extent(kAxis), kRows = tile_extent(1 - kAxis);
  static constexpr u32 kRuns = kElements / kRun, kTurns = ceil_div(kRuns, kElementwiseThreads);
  static constexpr bool kStraight = kAxis == kStraightAxis;
  static constexpr bool kPacked = kColumns % kRun != 0;  // short rows with no gaps, so runs span several
  static_assert(kStraight || !kPacked);

  GPURT_INLINE Side(const Shape& shape, const Strided<T>& array, const Position& corner)
      : first_(array.at(corner)),
        row_stride_(kPacked ? kColumns : array.strides[1 - kAxis]),
        column_stride_(kRun > 1 ? 1 : array.strides[kAxis]),
        rows_(smaller<i64>(shape.extents[1 - kAxis] - corner.on[1 - kAxis], kRows)),
        columns_(smaller<i64>(shape.extents[kAxis] - corner.on[kAxis], kColumns)) {}

  static GPURT_INLINE bool has(u32 turn) {
    return (turn + 1) * kElementwiseThreads <= kRuns || turn * kElementwiseThreads + threadIdx.x < kRuns;
  }

  // The i-th element of this turn's run.
  static GPURT_INLINE Held& in(SharedTile& tile, u32 turn, u32 i) {
    if (kElements & (kElements - 1)) return tile.at(index(turn * kElementwiseThreads + threadIdx.x, i));
    return tile.at(index(threadIdx.x, 0), index(turn * kElementwiseThreads, i));
  }

  // Calls visit(turn, address, whether the whole run is inside the array).
  template <class Visit>
  GPURT_INLINE void for_runs(Visit visit) const {
    T* common = first_;  // stepped, since a few strides recur and multiplying would take most of the time
#pragma unroll
    for (u32 turn = 0; turn < kTurns; ++turn) {
      if (has(turn)) visit(turn, common + offset(own_part(turn)), inside(turn) >= int(kRun));
      Place now = common_part(turn), next = common_part(turn + 1);
      common += int(next.row - now.row) * row_stride_ + int(next.column - now.column) * column_stride_;
    }
  }

  // Calls visit(in the array, in the tile) for the elements of the runs that the array's edge cuts.
  template <class Visit>
  GPURT_INLINE void for_cut_runs(SharedTile& tile, Visit visit) const {
    u32 turns = (kPacked ? rows_ * kColumns : columns_) % kRun ? kTurns : 0;
#pragma unroll 1
    for (u32 turn = 0; turn < turns; ++turn) {
      if (inside(turn) >= int(kRun)) continue;
#pragma unroll 1
      for (int i = 0; i < inside(turn); ++i) visit(first_[offset(own_part(turn)) + i], in(tile, turn, i));
    }
  }

 private:
  // Chunks that cross go down the rows a line at a time, so that a warp reaches every bank.
  static GPURT_INLINE Place place(u32 number) {
    if constexpr (kStraight) {
      return {number * kRun / kColumns, number * kRun % kColumns};
    } else {
      constexpr u32 kAbreast = smaller<u32>(kColumns / kRun, kRun > 1 ? kLineBytes / kChunkBytes : kElementwiseThreads);
      return {number / kAbreast % kRows, (number / kAbreast / kRows * kAbreast + number % kAbreast) * kRun};
    }
  }

  static GPURT_INLINE u32 index(u32 number, u32 i) {
    return kStraight ? number * kRun + i : (place(number).column + i) * kRows + place(number).row;
  }

  // A run's place is the sum of these. Single elements take many turns, but every thread steps alike between them.
  static GPURT_INLINE Place own_part(u32 turn) {
    return place(threadIdx.x + (kRun > 1 ? turn * kElementwiseThreads : 0));
  }
  static GPURT_INLINE Place common_part(u32 turn) { return place(kRun > 1 ? 0 : turn * kElementwiseThreads); }

  GPURT_INLINE i64 offset(Place at) const { return at.row * row_stride_ + at.column * column_stride_; }

  // How many adjacent elements, from this run's first, are inside the array.
  GPURT_INLINE int inside(u32 turn) const {
    Place own = own_part(turn), common = common_part(turn);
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
  // As words, or the compiler would give each small element a register while the loads are in flight.
  using Words = Select<sizeof(Values) == kChunkBytes, Chunk<u32>, Values>;
  Words runs[Source::kTurns] = {};
  source.for_runs([&](u32 turn, const From* address, bool whole) GPURT_INLINED {
    if (whole) runs[turn] = *reinterpret_cast<const Words*>(address);
  });
#pragma unroll
  for (u32 turn = 0; turn < Source::kTurns; ++turn) {
    if (!Source::has(turn)) break;
    if constexpr (Source::kStraight) {
      Words run;  // copied a word at a time, or AMD's compiler leaves `runs` in memory
#pragma unroll
      for (u32 i = 0; i < sizeof(run) / sizeof(run.items[0]); ++i) run.items[i] = runs[turn].items[i];
      reinterpret_cast<Words&>(Source::in(tile, turn, 0)) = run;
    } else {
      Values run = bit_cast<Values>(runs[turn]);
#pragma unroll
      for (u32 i = 0; i < Source::kRun; ++i) Source::in(tile, turn, i) = convert<Held>(run.items[i]);
    }
  }
  source.for_cut_runs(tile, [](From element, Held& held) { held = convert<Held>(element); });
}

GPURT_INLINE void store(SharedTile& tile, const Target& target) {
  using Values = Vector<To, Target::kRun>;
  target.for_runs([&](u32 turn, To* address, bool whole) GPURT_INLINED {
    Values run;
    if constexpr (Target::kStraight) {
      run = reinterpret_cast<Values&>(Target::in(tile, turn, 0));
    } else {
#pragma unroll
      for (u32 i = 0; i < Target::kRun; ++i) run.items[i] = convert<To>(Target::in(tile, turn, i));
    }
    if (whole) *reinterpret_cast<Values*>(address) = run;
  });
  target.for_cut_runs(tile, [](To& element, Held held) { element = convert<To>(held); });
}

// Blocks go along the axis with fewer tiles first, so that those which run together cover whole rows of it.
GPURT_INLINE Position corner_of_tile(const Shape& shape) {
  u32 across = (u64(shape.extents[0]) + GPURT_WIDTH - 1) / GPURT_WIDTH;
  u32 down = (u64(shape.extents[1]) + GPURT_HEIGHT - 1) / GPURT_HEIGHT;
  Position corner = shape.locate(blockIdx.x, smaller(across, down), larger(across, down));
  i64 sooner = corner.on[0], later = corner.on[1];
  corner.on[0] = (across <= down ? sooner : later) * GPURT_WIDTH;
  corner.on[1] = (across <= down ? later : sooner) * GPURT_HEIGHT;
  return corner;
}

// Asking for only four resident blocks stops the compiler from putting loads off to save registers.
extern "C" __global__ void __launch_bounds__(kElementwiseThreads, 4)
    transpose(Shape shape, Strided<To> to, Strided<const From> from) {
  __shared__ SharedTile tile;
  Position corner = corner_of_tile(shape);
  load(tile, Source(shape, from, corner));
  __syncthreads();
  store(tile, Target(shape, to, corner));
}
