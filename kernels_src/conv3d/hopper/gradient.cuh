// What the weight gradient's two kernels share: how dw is divided into tiles, and how a tile is stored.
//
// A halo (see halo_tiles.cuh) holds the input of one pass over the filter, for kRowBytes of channels. A halo tap is one
// tap of one halo, and a tap group is the halo taps that together fill wgmma's M. A tile is all the tap groups of
// kHalos halos, by kFilters filters.
#pragma once

#include "conv3d/hopper/halo_tiles.cuh"

constexpr int kHalos = GPURT_HALOS;
constexpr int kTapGroups = GPURT_TAP_GROUPS;  // per warpgroup
constexpr int kHaloTaps = HaloTiles::kTapsDown * HaloTiles::kTapsAcross, kTapsPerGroup = kWgmmaM / kRowChannels;

// A group's halo taps must be evenly spaced in a stage. Any two are, and so are the taps of one column of the filter.
struct TapGroup {
  int first, step, count;

  static GPURT_INLINE int offset_of(u32 halo_tap) {
    return halo_tap / kHaloTaps * HaloTiles::kMTileBytes + HaloTiles::offset_of_tap(halo_tap % kHaloTaps);
  }

  static GPURT_INLINE TapGroup at(u32 index) {
    constexpr int kAcross = HaloTiles::kTapsAcross, kDown = HaloTiles::kTapsDown;
    if constexpr (kTapsPerGroup <= 2) {
      int first = index * kTapsPerGroup, count = smaller(kHalos * kHaloTaps - first, kTapsPerGroup);
      if (count <= 0) return {};
      return count == 2 && offset_of(first + 1) < offset_of(first) ? TapGroup{first + 1, -1, 2}
                                                                   : TapGroup{first, 1, count};
    } else {
      constexpr u32 kInColumn = ceil_div(kDown, kTapsPerGroup);
      int column = index / kInColumn, top = index % kInColumn * kTapsPerGroup;
      int first = column / kAcross * kHaloTaps + top * kAcross + column % kAcross;
      return column < kHalos * kAcross ? TapGroup{first, kAcross, smaller(kDown - top, kTapsPerGroup)} : TapGroup{};
    }
  }
};

struct Tile {
  int group, filter, halo;  // `filter` and `halo` are the tile's first, counted within its group
};

// Four accumulator values for each thread of a warpgroup: one tap group by eight filters.
using Strip = Chunk<float>[kWarpgroupThreads];
constexpr int kStripsPerGroup = kFilters / 8, kTileStrips = kConsumers * kTapGroups * kStripsPerGroup;

struct Problem {
  Pixels<Out> dw;  // its sample axis is the filter
  i64 dw_channel_stride;
  Pixels<const In> x;
  Strip* partials;  // of the split tiles, ordered by split
  PixelTiling tiling;
  Divisor filter_blocks, halo_sets, passes;
  // One block computes each of the first `whole_tiles`. Every other tile is split among `splits` blocks.
  Divisor split_tiles;
  u32 whole_tiles, splits;
  int filters, channels;                // of a group in dw
  int padded_filters, padded_channels;  // of a group in dy and x

  GPURT_INLINE Tile tile(u32 index) const {
    int filter = filter_blocks.divide(index) * kFilters, halo = halo_sets.divide(index) * kHalos;
    return {int(index), filter, halo};
  }

  // The tap at `index` in the order of dw.
  GPURT_INLINE Pixel tap(u32 index) const {
    const Axis* axes = tiling.geometry.axes;
    int x = axes[2].taps.divide(index), y = axes[1].taps.divide(index);
    return {0, {int(index), y, x}};
  }
};

// Stores a thread's accumulator values for one tap group. They lie in two of the group's rows.
class TapGroupWriter {
 public:
  GPURT_INLINE TapGroupWriter(const Problem& problem, Tile tile, int index) : stride_(problem.dw.sample_stride) {
    TapGroup tap_group = TapGroup::at(index);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 row = Accumulator::m(2 * half), halo_tap = tap_group.first + row / kRowChannels * tap_group.step;
      u32 block = tile.halo + halo_tap / kHaloTaps, pass = problem.passes.divide(block);
      int channel = block * kRowChannels + row % kRowChannels;
      Pixel tap = problem.tap(pass * kHaloTaps + halo_tap % kHaloTaps);
      tap.sample = tile.group * problem.filters + tile.filter;
      rows_[half] = problem.dw.of(tap) + channel * problem.dw_channel_stride;
      bool exists = row / kRowChannels < tap_group.count && channel < problem.channels;
      filters_[half] = exists ? problem.filters - tile.filter : 0;
    }
  }

  GPURT_INLINE void write(int strip, const float* acc) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int filter = strip * 8 + Accumulator::n(i);
      Out& element = rows_[i / 2][filter * stride_];
      if (filter < filters_[i / 2]) element = convert<Out>(GPURT_ADDS ? convert<float>(element) + acc[i] : acc[i]);
    }
  }

 private:
  Out* rows_[2];
  int filters_[2];
  i64 stride_;
};
