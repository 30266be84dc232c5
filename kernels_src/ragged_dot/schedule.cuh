// Cuts a ragged dot into tiles, from group sizes that only the device has seen.
#pragma once

#include "gpurt/matrix.cuh"
#include "gpurt/prelude.cuh"

namespace gpurt {

struct GroupSizes {
  const void* data;
  i64 stride;  // in elements
  int count;
  enum Type : int { int32, int64, uint64 } type;

  GPURT_INLINE i64 at(u32 group) const {
    if (group >= u32(count)) return 0;
    if (type == int32) return static_cast<const int*>(data)[group * stride];
    i64 size = static_cast<const i64*>(data)[group * stride];
    return type == uint64 ? smaller(u64(size), ~u64(0) >> 1) : size;
  }
};

struct alignas(16) Tile {
  int group, row, rows, column_block;

  GPURT_INLINE bool exists() const { return rows > 0; }
};

// Numbers the tiles group by group. A whole warp uses it together, and looks at one group a lane.
//
// A group's rows are shared evenly among its tiles, in units of kRowUnit, so none is a sliver.
// Tiles go down a band of rows before they move across, so that neighbours meet in L2.
template <int kMaxRows, int kRowUnit, int kMaxBand>
class Schedule {
 public:
  GPURT_INLINE Schedule(GroupSizes sizes, int rows, int column_blocks)
      : sizes_(sizes), limit_(rows), column_blocks_(column_blocks) {}

  // The tile with this index, which must not be lower than the last one asked for.
  GPURT_INLINE Tile find(u32 index) {
    int lane;
    while ((lane = first_lane(tiles_end_ > index / column_blocks_)) < 0) {
      if (!read_next_groups()) return {};
    }
    u32 rows = shuffle(rows_, lane), tiles = ceil_div(rows, kMaxRows);
    index -= (shuffle(tiles_end_, lane) - tiles) * column_blocks_;

    u32 band_height = ceil_div(tiles, ceil_div(tiles, kMaxBand));
    u32 band_top = index / column_blocks_ / band_height * band_height;
    u32 height = smaller(band_height, tiles - band_top), in_band = index - band_top * column_blocks_;
    u32 tile = band_top + in_band % height;

    u32 units = ceil_div(rows, kRowUnit), each = units / tiles, spare = units % tiles;
    u32 begin = (tile * each + smaller(tile, spare)) * kRowUnit;
    u32 end = smaller(begin + (each + (tile < spare)) * kRowUnit, rows);
    return {int(next_group_ - kWarpSize + lane), int(shuffle(rows_end_, lane) - rows + begin), int(end - begin),
            int(in_band / height)};
  }

  // How many rows belong to a group. No tile can be found after this.
  GPURT_INLINE int covered_rows() {
    while (read_next_groups()) {}
    return shuffle(rows_end_, kWarpSize - 1);
  }

 private:
  // Sums stop at the number of rows, which both clips the groups and rules out overflow.
  GPURT_INLINE u32 running_sum(u32 before, u32 mine) const {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      u32 theirs = shuffle_up(mine, distance);
      if (lane_index() >= distance) mine = smaller(mine + theirs, limit_);
    }
    return smaller(before + mine, limit_);
  }

  GPURT_INLINE bool read_next_groups() {
    u32 rows_before = shuffle(rows_end_, kWarpSize - 1), size;
    do {
      if (next_group_ >= u32(sizes_.count) || rows_before == limit_) return false;
      size = clamp<i64>(sizes_.at(next_group_ + lane_index()), 0, limit_);
      next_group_ += kWarpSize;
    } while (first_lane(size > 0) < 0);
    rows_end_ = running_sum(rows_before, size);
    u32 rows_begin = shuffle_up(rows_end_, 1);
    rows_ = rows_end_ - (lane_index() == 0 ? rows_before : rows_begin);
    tiles_end_ = running_sum(shuffle(tiles_end_, kWarpSize - 1), ceil_div(rows_, kMaxRows));
    return true;
  }

  GroupSizes sizes_;
  u32 limit_, column_blocks_, next_group_ = 0;
  u32 rows_ = 0, rows_end_ = 0, tiles_end_ = 0;  // of this lane's group; tiles count one column block
};

// Zeroes rows `begin` to `end`, as warp number `warp` of `warps`.
template <class Out>
GPURT_INLINE void zero_rows(Matrix<Out> out, u32 begin, u32 end, u32 columns, u32 warp, u32 warps) {
#pragma unroll 1
  for (u32 row = begin + warp; row < end; row += warps) {
#pragma unroll 1
    for (u32 column = lane_index() * kPerChunk<Out>; column < columns; column += kWarpSize * kPerChunk<Out>) {
      store_chunk(out, row, column, Chunk<Out>{}, columns - column);
    }
  }
}

}  // namespace gpurt
