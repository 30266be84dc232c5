// Patches of 64 consecutive pixels, which TMA gathers anew for each tap. That costs several times the traffic
// that squares do, but it wastes nothing on small planes or on far-flung taps.
#pragma once

#include "conv3d/hopper/problem.cuh"

struct Runs {
  static constexpr int kTapsDown = 1, kTapsAcross = 1;  // in a pass
  static constexpr int kPatchBytes = kWgmmaM * kRowBytes, kGroupBytes = 8 * kRowBytes;

  static GPURT_CONSTEXPR int offset_of_tap(int) { return 0; }

  static GPURT_INLINE Pixel pixel(const Patching& patching, u32 patch, int row) {
    Pixel found;
    u32 index = patch * kWgmmaM + row;
#pragma unroll
    for (int a = 2; a >= 0; --a) found.at[a] = patching.geometry.axes[a].outputs.divide(index);
    found.sample = index;
    return found;
  }

  // A pass is a tap.
  static GPURT_INLINE Range passes(const Patching& patching, u32, u32) {
    const Axis* axes = patching.geometry.axes;
    return {0, int(axes[0].taps.value * axes[1].taps.value * axes[2].taps.value)};
  }

  template <int kCount>
  class Loader {
   public:
    GPURT_INLINE Loader(const Patching& patching, u32 first)
        : axes_(patching.geometry.axes), origin_(patching.origin(pixel(patching, first, 0))) {}

    // By one warp.
    GPURT_INLINE void load(u8* stage, const TensorMap& x, u32 pass, int channel, Barrier& full) const {
      if (!elected()) return;
      int across = axes_[2].taps.divide(pass), down = axes_[1].taps.divide(pass);
      Corner shift = {across * axes_[2].dilation, down * axes_[1].dilation, int(pass) * axes_[0].dilation};
      full.arrive_expecting(kCount * kPatchBytes);
      load_run(stage, x, {channel, origin_.at[2], origin_.at[1], origin_.at[0], origin_.sample}, shift, full);
    }

   private:
    const Axis* axes_;
    Pixel origin_;
  };
};
