// Cuts a ragged dot whose sizes split m into tiles, from group sizes that only the device has seen.
#pragma once

#include "gpurt/matrix.cuh"
#include "ragged_dot/sizes.cuh"

namespace gpurt {

struct alignas(16) Tile {
  int group, row, rows, column_block;

  GPURT_INLINE bool exists() const { return rows > 0; }
};

// Numbers the tiles group by group. A whole warp uses it together, and looks at one group a lane.
//
// A group's rows are shared evenly among its tiles, in units of kRowUnit, so none is a sliver.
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

    auto [tile, column_block] = Place::in_bands(index, tiles, column_blocks_, kMaxBand);
    u32 units = ceil_div(rows, kRowUnit), each = units / tiles, spare = units % tiles;
    u32 begin = (tile * each + smaller(tile, spare)) * kRowUnit;
    u32 end = smaller(begin + (each + (tile < spare)) * kRowUnit, rows);
    return {int(next_group_ - kWarpSize + lane), int(shuffle(rows_end_, lane) - rows + begin), int(end - begin),
            int(column_block)};
  }

  // How many rows belong to a group. No tile can be found after this.
  GPURT_INLINE int covered_rows() {
    while (read_next_groups()) {}
    return shuffle(rows_end_, kWarpSize - 1);
  }

 private:
  GPURT_INLINE bool read_next_groups() {
    u32 rows_before = shuffle(rows_end_, kWarpSize - 1), size;
    do {
      if (next_group_ >= u32(sizes_.count) || rows_before == limit_) return false;
      size = sizes_.at(next_group_ + lane_index(), limit_);
      next_group_ += kWarpSize;
    } while (first_lane(size > 0) < 0);
    rows_end_ = running_sum(rows_before, size, limit_);
    u32 rows_begin = shuffle_up(rows_end_, 1);
    rows_ = rows_end_ - (lane_index() == 0 ? rows_before : rows_begin);
    tiles_end_ = running_sum(shuffle(tiles_end_, kWarpSize - 1), ceil_div(rows_, kMaxRows), limit_);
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
