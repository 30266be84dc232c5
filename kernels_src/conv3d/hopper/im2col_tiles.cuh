// Im2col tiles: M tiles of 64 consecutive pixels, which TMA's im2col mode gathers again for each tap. That takes
// several times the traffic of halo tiles, but wastes nothing on small planes or widely dilated filters.
#pragma once

#include "conv3d/hopper/problem.cuh"

struct Im2colTiles {
  static constexpr int kTapsDown = 1, kTapsAcross = 1;  // in a pass
  static constexpr int kMTileBytes = kWgmmaM * kRowBytes, kGroupBytes = 8 * kRowBytes;

  static GPURT_CONSTEXPR int offset_of_tap(int) { return 0; }

  static GPURT_INLINE Pixel pixel(const PixelTiling& tiling, u32 m_tile, int row) {
    Pixel found;
    u32 index = m_tile * kWgmmaM + row;
#pragma unroll
    for (int a = 2; a >= 0; --a) found.at[a] = tiling.geometry.axes[a].outputs.divide(index);
    found.sample = index;
    return found;
  }

  // A pass is a tap.
  static GPURT_INLINE Range passes(const PixelTiling& tiling, u32, u32) {
    const Axis* axes = tiling.geometry.axes;
    return {0, int(axes[0].taps.value * axes[1].taps.value * axes[2].taps.value)};
  }

  template <int kCount>
  class Loader {
   public:
    GPURT_INLINE Loader(const PixelTiling& tiling, u32 first)
        : axes_(tiling.geometry.axes), origin_(tiling.origin(pixel(tiling, first, 0))) {}

    // A whole warp calls this together. These tiles take no history.
    GPURT_INLINE void load(u8* stage, Frames<TensorMap> frames, u32 pass, int channel, Barrier& full) const {
      if (!elect_one()) return;
      int across = axes_[2].taps.divide(pass), down = axes_[1].taps.divide(pass);
      TmaCoord shift = {across * axes_[2].dilation, down * axes_[1].dilation, int(pass) * axes_[0].dilation};
      full.arrive_expect_tx(kCount * kMTileBytes);
      const int* at = origin_.at;
      tma_load_im2col(stage, frames.x, {channel, at[2], at[1], at[0], origin_.sample}, shift, full);
    }

   private:
    const Axis* axes_;
    Pixel origin_;
  };
};
