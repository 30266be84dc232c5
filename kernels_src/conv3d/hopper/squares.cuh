// Patches of 8 x 8 pixels in one plane. A square is loaded once for each plane of the filter, with the halo that
// its windows reach, and each tap of that plane is a shifted view of it.
#pragma once

#include "conv3d/hopper/problem.cuh"

struct Reach {
  int taps, stride, dilation;

  GPURT_CONSTEXPR int span() const { return (taps - 1) * dilation + 1; }
};

struct Squares {
  static constexpr int kSide = 8;
  static constexpr Reach kY = {GPURT_REACH_Y}, kX = {GPURT_REACH_X};
  static constexpr int kTapsDown = kY.taps, kTapsAcross = kX.taps, kStrideY = kY.stride, kStrideX = kX.stride;
  static constexpr int kDilationY = kY.dilation, kDilationX = kX.dilation;

  // wgmma needs each eight pixels adjacent, so a strided halo is dealt into phases, column by column.
  static constexpr int kPhases = smaller(kStrideX, kX.span());
  static constexpr int kRows = (kSide - 1) * kStrideY + kY.span(), kColumns = kSide + (kX.span() - 1) / kStrideX;
  static constexpr int kPitch = kColumns * kRowBytes, kPhaseBytes = ceil_div(kRows * kColumns, 8) * 8 * kRowBytes;
  static constexpr int kPatchBytes = kPhases * kPhaseBytes, kGroupBytes = kStrideY * kPitch;

  static GPURT_CONSTEXPR int offset_of_tap(int tap) {
    int y = u32(tap) / kTapsAcross * kDilationY, x = u32(tap) % kTapsAcross * kDilationX;
    return u32(x) % kStrideX * kPhaseBytes + y * kPitch + u32(x) / kStrideX * kRowBytes;
  }

  // Depth comes before height, so that the planes that share an input meet in L2.
  static GPURT_INLINE Pixel pixel(const Patching& patching, u32 patch, int row) {
    int x = patching.across.divide(patch), z = patching.sweeps.divide(patch) * patching.sweep_planes;
    int y = patching.down.divide(patch);
    return {int(patch), {z, y * kSide + row / kSide, x * kSide + row % kSide}};
  }

  // A pass is a plane of the filter. Those that meet nothing but zeros for all these patches are left out.
  static GPURT_INLINE Range passes(const Patching& patching, u32 first, u32 last) {
    const Axis& depth = patching.geometry.axes[0];
    Range planes = {0, int(depth.taps.value)};
    patching.across.divide(first), patching.across.divide(last);
    u32 more = last - first, low = depth.outputs.divide(first);
    if (GPURT_REPLICATE || low + more >= depth.outputs.value) return planes;
    while (planes.begin < planes.end && depth.origin(low + more) + planes.begin * depth.dilation < 0) ++planes.begin;
    while (planes.begin < planes.end && depth.origin(low) + (planes.end - 1) * depth.dilation >= depth.size) {
      --planes.end;
    }
    return planes;
  }

  static constexpr int kLoadedBytes = kPhases * kRows * kPitch;

  // By one thread. TMA's time goes by the rows of a box, so where it can, the map has whole lines of pixels for rows.
  static GPURT_INLINE void load(u8* patch, const TensorMap& x, Pixel corner, int channel, Barrier& full) {
#pragma unroll
    for (int phase = 0; phase < kPhases; ++phase) {
      int inner = GPURT_WHOLE_LINES ? corner.at[2] * kRowChannels : channel;
      int column = GPURT_WHOLE_LINES ? 0 : corner.at[2] + phase;
      load_box_5d(patch + phase * kPhaseBytes, x, {inner, column, corner.at[1], corner.at[0], corner.sample}, full);
    }
  }

  // By all the helpers, where TMA cannot serve. A thread takes one chunk of a column, in every few rows.
  static GPURT_INLINE void gather(u8* patch, Pixels<const In> x, const Axis* axes, Pixel corner, Range channels) {
    constexpr u32 kLanes = kPhases * kColumns * kRowChunks, kRowStep = larger(kHelperThreads / kLanes, 1u);
#pragma unroll 1
    for (u32 thread = helper_thread(); thread < kLanes * kRowStep; thread += kHelperThreads) {
      u32 chunk = thread % kRowChunks, across = thread % kLanes / kRowChunks;
      u32 phase = across % kPhases, column = across / kPhases;
      Pixel top = {corner.sample, {corner.at[0], 0, int(corner.at[2] + column * kStrideX + phase)}};
      int channel = channels.begin + chunk * kPerChunk<In>;
      bool inside = axes[0].reach(top.at[0]) & axes[2].reach(top.at[2]) & (channel < channels.end);
      const In* source = x.of(top) + channel;
      u32 target = shared_address(patch) + phase * kPhaseBytes + column * kRowBytes + chunk * kChunkBytes;
#pragma unroll 5
      for (u32 i = 0; i < ceil_div(kRows, kRowStep); ++i) {
        u32 row = thread / kLanes + i * kRowStep, plain = target + row * kPitch;
        int y = corner.at[1] + row;
        bool present = inside & axes[1].reach(y);
        void* swizzled = __cvta_shared_to_generic(plain ^ plain / kSwizzleBytes % kRowChunks * kChunkBytes);
        if (kRows % kRowStep == 0 || row < kRows) copy_async(swizzled, source + y * x.strides[1], present);
      }
    }
  }

  // Fills stages with kCount patches, of which each lane of a warp knows one.
  template <int kCount>
  class Loader {
   public:
    GPURT_INLINE Loader(const Patching& patching, u32 first)
        : axes_(patching.geometry.axes),
          origin_(patching.origin(pixel(patching, smaller(first + lane_index(), patching.patches - 1), 0))) {}

    GPURT_INLINE void load(u8* stage, const TensorMap& x, int pass, int channel, Barrier& full) const {
      if (elected()) full.arrive_expecting(kCount * kLoadedBytes);
#pragma unroll 2
      for (int patch = 0; patch < kCount; ++patch) {
        Pixel corner = corner_of(patch, pass);
        if (elected()) Squares::load(stage + patch * kPatchBytes, x, corner, channel, full);
      }
    }

    GPURT_INLINE void gather(u8* stage, Pixels<const In> x, int pass, Range channels, Barrier& full) const {
#pragma unroll 1
      for (int patch = 0; patch < kCount; ++patch) {
        Squares::gather(stage + patch * kPatchBytes, x, axes_, corner_of(patch, pass), channels);
      }
      full.arrive_after_copies();
    }

   private:
    GPURT_INLINE Pixel corner_of(int patch, int pass) const {
      int z = shuffle(origin_.at[0], patch) + pass * axes_[0].dilation;
      return {shuffle(origin_.sample, patch), {z, shuffle(origin_.at[1], patch), shuffle(origin_.at[2], patch)}};
    }

    const Axis* axes_;
    Pixel origin_;
  };
};
