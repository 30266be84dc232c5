// A convolution as the Hopper kernels take it. gpurt/ops/conv3d/hopper/ packs it, and sets the GPURT_ macros.
#pragma once

#include "conv3d/geometry.cuh"
#include "gpurt/hopper/roles.cuh"

using namespace gpurt;
using namespace gpurt::hopper;

using In = GPURT_IN;
using Out = GPURT_OUT;

constexpr int kFilters = GPURT_FILTERS;  // per tile

// A stage holds this much of each pixel's channels.
constexpr int kRowBytes = GPURT_ROW_BYTES, kRowChannels = kRowBytes / sizeof(In), kRowChunks = kRowBytes / kChunkBytes;

struct Pixel {
  int sample, at[3];
};

// A tensor with contiguous channels.
template <class T>
struct Pixels {
  T* data;
  i64 sample_stride, strides[3];

  GPURT_INLINE T* of(Pixel pixel) const {
    const int* at = pixel.at;
    return data + pixel.sample * sample_stride + at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2];
  }
};

// The forward kernel's input, as tensor maps or as pixels. The frames of its history come before x's own.
template <class Source>
struct Frames {
  const Source &history, &x;
  int history_frames;

  // Returns the one that holds plane `z`, and makes `z` relative to it. A plane outside both stays outside.
  GPURT_INLINE const Source& holding(int& z) const {
    if (z < history_frames && history_frames) return history;
    z -= history_frames;
    return x;
  }
};

// How the output's pixels are divided into M tiles. An M tile is 64 pixels, the M of one wgmma.
struct PixelTiling {
  Geometry geometry;
  Divisor across, down;  // the number of halo tiles that cover a plane
  Divisor sweeps;        // the number of sweeps that cover the depth
  int sweep_planes, samples;
  u32 m_tiles;

  // Where the window of an output starts.
  GPURT_INLINE Pixel origin(Pixel pixel) const {
#pragma unroll
    for (int a = 0; a < 3; ++a) pixel.at[a] = geometry.axes[a].origin(pixel.at[a]);
    return pixel;
  }

  GPURT_INLINE bool has(Pixel pixel) const {
    bool inside = pixel.sample < samples;
#pragma unroll
    for (int a = 0; a < 3; ++a) inside &= u32(pixel.at[a]) < geometry.axes[a].outputs.value;
    return inside;
  }
};

struct Range {
  int begin, end;
};

template <int kBytes>
struct alignas(8 * kSwizzleBytes) Bytes {
  u8 bytes[kBytes];
};
