// Halo tiles: M tiles of 8 x 8 pixels in one plane. A tile is loaded once for each plane of the filter, together with
// the halo that its windows cover. Each tap of that plane is then a shifted view of the same shared memory.
#pragma once

#include "conv3d/hopper/problem.cuh"

struct FilterAxis {
  int taps, stride, dilation;

  GPURT_CONSTEXPR int span() const { return (taps - 1) * dilation + 1; }
};

struct HaloTiles {
  static constexpr int kSide = 8;
  static constexpr FilterAxis kY = {GPURT_FILTER_Y}, kX = {GPURT_FILTER_X};
  static constexpr int kTapsDown = kY.taps, kTapsAcross = kX.taps, kStrideY = kY.stride, kStrideX = kX.stride;
  static constexpr int kDilationY = kY.dilation, kDilationX = kX.dilation;

  // wgmma needs each eight pixels to be adjacent, so a strided halo's columns are de-interleaved into phases.
  static constexpr int kPhases = smaller(kStrideX, kX.span());
  static constexpr int kRows = (kSide - 1) * kStrideY + kY.span(), kColumns = kSide + (kX.span() - 1) / kStrideX;
  static constexpr int kPitch = kColumns * kRowBytes, kPhaseBytes = ceil_div(kRows * kColumns, 8) * 8 * kRowBytes;
  static constexpr int kMTileBytes = kPhases * kPhaseBytes, kGroupBytes = kStrideY * kPitch;

  static GPURT_CONSTEXPR int offset_of_tap(int tap) {
    int y = u32(tap) / kTapsAcross * kDilationY, x = u32(tap) % kTapsAcross * kDilationX;
    return u32(x) % kStrideX * kPhaseBytes + y * kPitch + u32(x) / kStrideX * kRowBytes;
  }

  // Tiles step through the depth before the height, so that output planes that share an input find it in L2.
  static GPURT_INLINE Pixel pixel(const PixelTiling& tiling, u32 m_tile, int row) {
    int x = tiling.across.divide(m_tile), z = tiling.sweeps.divide(m_tile) * tiling.sweep_planes;
    int y = tiling.down.divide(m_tile);
    return {int(m_tile), {z, y * kSide + row / kSide, x * kSide + row % kSide}};
  }

  // A pass is a plane of the filter. Planes that see only zero padding in all of these M tiles are skipped.
  static GPURT_INLINE Range passes(const PixelTiling& tiling, u32 first, u32 last) {
    const Axis& depth = tiling.geometry.axes[0];
    Range planes = {0, int(depth.taps.value)};
    tiling.across.divide(first), tiling.across.divide(last);
    u32 more = last - first, low = depth.outputs.divide(first);
    if (kDepthPadding != Padding::zeros || low + more >= depth.outputs.value) return planes;
    while (planes.begin < planes.end && depth.origin(low + more) + planes.begin * depth.dilation < 0) ++planes.begin;
    while (planes.begin < planes.end && depth.origin(low) + (planes.end - 1) * depth.dilation >= depth.size) {
      --planes.end;
    }
    return planes;
  }

  static constexpr int kLoadedBytes = kPhases * kRows * kPitch;

  // One thread calls this. TMA's time depends on the number of rows in a box, so where possible a row of the map is a
  // whole line of pixels.
  static GPURT_INLINE void load(u8* m_tile, Frames<TensorMap> frames, const Axis* axes, Pixel origin, int channel,
                                Barrier& full) {
    axes[0].apply_padding(kDepthPadding, origin.at[0]);
    const TensorMap& x = frames.holding(origin.at[0]);
#pragma unroll
    for (int phase = 0; phase < kPhases; ++phase) {
      int inner = GPURT_WHOLE_LINES ? origin.at[2] * kRowChannels : channel;
      int column = GPURT_WHOLE_LINES ? 0 : origin.at[2] + phase;
      tma_load_5d(m_tile + phase * kPhaseBytes, x, {inner, column, origin.at[1], origin.at[0], origin.sample}, full);
    }
  }

  // All the helpers call this, where TMA cannot be used. A thread copies one chunk of a column, in every few rows.
  static GPURT_INLINE void gather(u8* m_tile, Frames<Pixels<const In>> frames, const Axis* axes, Pixel origin,
                                  Range channels) {
    bool has_plane = axes[0].apply_padding(kDepthPadding, origin.at[0]);
    Pixels<const In> x = frames.holding(origin.at[0]);
    constexpr u32 kLanes = kPhases * kColumns * kRowChunks, kRowStep = larger(kHelperThreads / kLanes, 1u);
#pragma unroll 1
    for (u32 thread = helper_thread(); thread < kLanes * kRowStep; thread += kHelperThreads) {
      u32 chunk = thread % kRowChunks, across = thread % kLanes / kRowChunks;
      u32 phase = across % kPhases, column = across / kPhases;
      Pixel top = {origin.sample, {origin.at[0], 0, int(origin.at[2] + column * kStrideX + phase)}};
      int channel = channels.begin + chunk * kPerChunk<In>;
      bool inside = has_plane & axes[2].apply_padding(kWidthPadding, top.at[2]) & (channel < channels.end);
      const In* source = x.of(top) + channel;
      u32 target = shared_address(m_tile) + phase * kPhaseBytes + column * kRowBytes + chunk * kChunkBytes;
#pragma unroll 5
      for (u32 i = 0; i < ceil_div(kRows, kRowStep); ++i) {
        u32 row = thread / kLanes + i * kRowStep, plain = target + row * kPitch;
        int y = origin.at[1] + row;
        bool present = inside & axes[1].apply_padding(kHeightPadding, y);
        void* swizzled = __cvta_shared_to_generic(plain ^ plain / kSwizzleBytes % kRowChunks * kChunkBytes);
        if (kRows % kRowStep == 0 || row < kRows) copy_async(swizzled, source + y * x.strides[1], present);
      }
    }
  }

  // Fills stages with kCount M tiles. Each lane of a warp holds the origin of one of them.
  template <int kCount>
  class Loader {
   public:
    GPURT_INLINE Loader(const PixelTiling& tiling, u32 first)
        : axes_(tiling.geometry.axes),
          origin_(tiling.origin(pixel(tiling, smaller(first + lane_index(), tiling.m_tiles - 1), 0))) {}

    GPURT_INLINE void load(u8* stage, Frames<TensorMap> x, int pass, int channel, Barrier& full) const {
      if (elect_one()) full.arrive_expect_tx(kCount * kLoadedBytes);
#pragma unroll 2
      for (int m_tile = 0; m_tile < kCount; ++m_tile) {
        Pixel origin = origin_of(m_tile, pass);
        if (elect_one()) HaloTiles::load(stage + m_tile * kMTileBytes, x, axes_, origin, channel, full);
      }
    }

    GPURT_INLINE void gather(u8* stage, Frames<Pixels<const In>> x, int pass, Range channels, Barrier& full) const {
#pragma unroll 1
      for (int m_tile = 0; m_tile < kCount; ++m_tile) {
        HaloTiles::gather(stage + m_tile * kMTileBytes, x, axes_, origin_of(m_tile, pass), channels);
      }
      full.arrive_after_copies();
    }

   private:
    GPURT_INLINE Pixel origin_of(int m_tile, int pass) const {
      int z = shuffle(origin_.at[0], m_tile) + pass * axes_[0].dilation;
      return {shuffle(origin_.sample, m_tile), {z, shuffle(origin_.at[1], m_tile), shuffle(origin_.at[2], m_tile)}};
    }

    const Axis* axes_;
    Pixel origin_;
  };
};
