// The data gradient of a strided convolution, in one launch. The pixels of dx that lie a stride apart form a phase, and
// each phase is a plain convolution of dy. All phases share one window, and each uses only the positions in it where
// the filter has a tap.
#pragma once

#include "conv3d/hopper/problem.cuh"

struct PhaseAxis {
  Divisor stride;
  int first_tap;     // the filter's tap that phase 0 has at the start of the window
  int taps, length;  // the extents of the filter and of the result
};

class Phase {
 public:
  // Decodes the phase from the low digits of `index`, and leaves the quotient there.
  GPURT_INLINE Phase(const PhaseAxis* axes, u32& index) : axes_(axes) {
#pragma unroll
    for (int a = 2; a >= 0; --a) offsets_[a] = axes[a].stride.divide(index);
  }

  // Returns the filter's tap at position `place` of the window, along axis `a`.
  GPURT_INLINE int tap(int a, int place) const {
    return axes_[a].first_tap + offsets_[a] - place * axes_[a].stride.value;
  }
  GPURT_INLINE bool has_tap(int a, int place) const { return u32(tap(a, place)) < u32(axes_[a].taps); }
  GPURT_INLINE int tap_in_plane(int down, int across) const { return tap(1, down) * axes_[2].taps + tap(2, across); }

  // Returns a bit for each position in a plane of the window that has a tap. The host ensures that there are at most
  // 32.
  template <int kDown, int kAcross>
  GPURT_INLINE u32 tap_mask() const {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < smaller(kDown * kAcross, 32); ++i) {
      bits |= u32(has_tap(1, i / kAcross) && has_tap(2, i % kAcross)) << i;
    }
    return bits;
  }

  GPURT_INLINE Range planes(Range window) const {
    while (window.begin < window.end && !has_tap(0, window.begin)) ++window.begin;
    while (window.begin < window.end && !has_tap(0, window.end - 1)) --window.end;
    return window;
  }

  // Maps one of this phase's pixels to its position in the result. Returns whether that is in bounds.
  GPURT_INLINE bool to_result(Pixel& pixel) const {
    bool inside = true;
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      pixel.at[a] = u32(pixel.at[a]) * axes_[a].stride.value + offsets_[a];
      inside &= u32(pixel.at[a]) < u32(axes_[a].length);
    }
    return inside;
  }

 private:
  const PhaseAxis* axes_;
  int offsets_[3];
};
