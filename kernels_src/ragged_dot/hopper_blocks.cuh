// The main loop for fp8 whose scales vary along k, in tall groups.
//
// With the tokens on wgmma's N side, each thread would read a scale for every second accumulator value of every stage,
// and shared memory would be the bottleneck. So here they are on the M side, where a thread needs two scales. That
// rounds a group up to bands of 64 rows. The warpgroups take a tile's bands alternately, across all its columns.
#pragma once

#include "ragged_dot/hopper_scales.cuh"

constexpr int kBands = kRows / kWgmmaM / kConsumers, kBandAccs = kColumns / 2;  // per warpgroup, and per thread
constexpr int kParts = kColumns > 192 ? 2 : 1, kPartColumns = kColumns / kParts;  // of a band, to fit in registers
constexpr int kScaleRuns = kPartColumns == 128 ? 1 : kPartColumns / kWgmmaM;  // of columns in a part that share a scale

using WarpSubtile = Box<16>;
using WarpSubtiles = WarpSubtile[GPURT_SUBTILES / (kConsumers * 4)];
using Shared = Block<ScalePipeline, Tile, WarpSubtiles[kConsumers * 4]>;
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

GPURT_INLINE int first_row(int warpgroup, int band) { return (band * kConsumers + warpgroup) * kWgmmaM; }

template <int kUsedBands>
GPURT_INLINE void multiply_bands(ScalePipeline::Consumer& consumer, Accumulator& total, int steps) {
  Accumulator sums = {};
  consumer.wait();
#pragma unroll 1
  for (int left = steps - 1; left >= 0; --left) {
    auto& stage = consumer.stage();
    int slot = consumer.advance();
    if (kGathers) fence_proxy_async();
    if (kUsedBands == 0) __syncwarp(), consumer.release(slot);
    if (kUsedBands == 0 && left > 0) consumer.wait();
#pragma unroll
    for (int unit = 0; unit < kUsedBands * kParts; ++unit) {
      int row = first_row(consumer.warpgroup, unit / kParts), box = unit % kParts * kPartColumns / kWgmmaM;
      // The scales are read first, since a load would not be issued until the last wgmma had been.
      auto scales = reinterpret_cast<Vector<float, 2>*>(stage.b_scales[row / 16])[threadIdx.x % kWarpgroupThreads / 4];
      float of_weights[kScaleRuns], factors[kScaleRuns][2];
      for (int i = 0; i < kScaleRuns; ++i) of_weights[i] = stage.a_scales[box + i];
      multiply_stage<Lhs, Rhs, kPartColumns>(sums, Descriptor<Major::k>(stage.b.rows[row]),
                                             Descriptor<Major::k>(&stage.a[box]), false);
      for (int i = 0; i < 2 * kScaleRuns; ++i) factors[i / 2][i % 2] = scales.items[i % 2] * of_weights[i / 2];
      bool is_last = unit == kUsedBands * kParts - 1;
      if (is_last && left > 0) consumer.wait();  // overlaps with the wgmmas in flight
      wgmma_wait<0>();
      fence_operands<kPartColumns / 2>(sums.values);
      if (is_last) __syncwarp(), consumer.release(slot);
#pragma unroll
      for (int i = 0; i < kPartColumns / 2; ++i) {
        float factor = factors[2 * i * kScaleRuns / kPartColumns][i / 2 % 2];
        total.values[unit * kPartColumns / 2 + i] += sums.values[i] * factor;
      }
    }
  }
}

// Adds a tile's product to the accumulator, one band after another.
GPURT_INLINE void multiply_blocks(ScalePipeline::Consumer& consumer, Accumulator& acc, Extent extent) {
  if (kBands > 1 && extent.width > first_row(consumer.warpgroup, 1)) {
    multiply_bands<kBands>(consumer, acc, extent.steps);
  } else if (extent.width > first_row(consumer.warpgroup, 0)) {
    multiply_bands<1>(consumer, acc, extent.steps);
  } else {
    multiply_bands<0>(consumer, acc, extent.steps);
  }
}

// Stores the first rows and columns of a warp's subtile. The output's rows must be whole chunks.
GPURT_INLINE void store_chunks(WarpSubtile& subtile, Matrix<Out> out, int rows, int columns) {
  int row = lane_index() / 8, chunk = lane_index() % 8;
  Chunk<u32> chunks[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) chunks[i] = *static_cast<Chunk<u32>*>(subtile.chunk(row + 4 * i, chunk));
  Out* to = out.data + row * out.row_stride + chunk * kPerChunk<Out>;
#pragma unroll
  for (int i = 0; i < 4; ++i, to += 4 * out.row_stride) {
    if (row + 4 * i < rows && chunk * kPerChunk<Out> < columns) *reinterpret_cast<Chunk<u32>*>(to) = chunks[i];
  }
}
