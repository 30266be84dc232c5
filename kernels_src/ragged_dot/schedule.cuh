// The tile scheduler of a ragged dot whose sizes split m. It runs on the device, since the host never sees the sizes.
#pragma once

#include "gpurt/matrix.cuh"
#include "ragged_dot/sizes.cuh"

namespace gpurt {

struct alignas(16) Tile {
  int group, row, rows, column_block;

  GPURT_INLINE bool exists() const { return rows > 0; }
};

// Numbers the tiles group by group. A whole warp uses the scheduler together, and each lane looks at one group.
//
// A group's rows are divided evenly among its tiles, in units of kRowUnit, so that no tile is very short.
template <int kMaxRows, int kRowUnit, int kMaxBand>
class Schedule {
 public:
  GPURT_INLINE Schedule(GroupSizes sizes, int rows, int column_blocks)
      : sizes_(sizes), limit_(rows), column_blocks_(column_blocks) {}

  // Returns the tile with this index. Indices must not decrease from call to call.
  GPURT_INLINE Tile find(u32 index) {
    int lane;
    while ((lane = first_lane(tiles_end_ > index / column_blocks_)) < 0) {
      if (!read_next_groups(index / column_blocks_)) return {};
    }
    u32 rows = shuffle(rows_, lane), tiles = ceil_div(rows, kMaxRows);
    index -= (shuffle(tiles_end_, lane) - tiles) * column_blocks_;

    auto [tile, column_block] = TileCoord::rasterize(index, tiles, column_blocks_, kMaxBand);
    u32 units = ceil_div(rows, kRowUnit), each = units / tiles, spare = units % tiles;
    u32 begin = (tile * each + smaller(tile, spare)) * kRowUnit;
    u32 end = smaller(begin + (each + (tile < spare)) * kRowUnit, rows);
    return {int(next_group_ - kWarpSize + lane), int(shuffle(rows_end_, lane) - rows + begin), int(end - begin),
            int(column_block)};
  }

  // Returns how many rows belong to any group. find() cannot be called after this.
  GPURT_INLINE int covered_rows() {
    while (read_next_groups(~0u)) {}
    return shuffle(rows_end_, kWarpSize - 1);
  }

 private:
  static constexpr u32 kSkipGroups = 16 * kWarpSize;  // groups

  // Skips kSkipGroups groups at once, if none is clipped and all lie before the row of tiles that is `wanted`.
  GPURT_INLINE bool skip_groups(u32 wanted) {
    u32 rows = 0, tiles = 0;
#pragma unroll 8
    for (u32 group = next_group_ + lane_index(), i = 0; i < kSkipGroups; i += kWarpSize) {
      u32 size = sizes_.at(group + i, limit_);
      rows = smaller(rows + size, limit_), tiles = smaller(tiles + ceil_div(size, kMaxRows), limit_);
    }
    rows = shuffle(running_sum(shuffle(rows_end_, kWarpSize - 1), rows, limit_), kWarpSize - 1);
    tiles = shuffle(running_sum(shuffle(tiles_end_, kWarpSize - 1), tiles, limit_), kWarpSize - 1);
    if (rows == limit_ || tiles > wanted) return false;
    rows_end_ = rows, tiles_end_ = tiles, next_group_ += kSkipGroups;
    return true;
  }

  GPURT_INLINE bool read_next_groups(u32 wanted) {
    u32 rows_before = shuffle(rows_end_, kWarpSize - 1), count = sizes_.count;
    if (next_group_ >= count || rows_before == limit_) return false;
    if (next_group_ % kSkipGroups == 0 && count - next_group_ > kSkipGroups / 2 && skip_groups(wanted)) return true;
    rows_end_ = running_sum(rows_before, sizes_.at(next_group_ + lane_index(), limit_), limit_);
    next_group_ += kWarpSize;
    u32 rows_begin = shuffle_up(rows_end_, 1);
    rows_ = rows_end_ - (lane_index() == 0 ? rows_before : rows_begin);
    tiles_end_ = running_sum(shuffle(tiles_end_, kWarpSize - 1), ceil_div(rows_, kMaxRows), limit_);
    return true;
  }

  GroupSizes sizes_;
  u32 limit_, column_blocks_, next_group_ = 0;
  u32 rows_ = 0, rows_end_ = 0, tiles_end_ = 0;  // for this lane's group; tiles are counted in one column block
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
