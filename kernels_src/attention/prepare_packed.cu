// Prepares one side (queries or keys) of packed sequences for a flash kernel. It numbers the sequences' tiles, so that
// a block can find its own by bisection, and it clears the rows of the results that are in no sequence.
#include "attention/problem.cuh"

using T = GPURT_TYPE;
constexpr int kThreads = 128, kLanes = 16;  // kLanes clear one row

struct Results {
  Heads<T> first, second;  // `second` and `stats` may be null
  Heads<float> stats;
  int first_features, second_features;
};

GPURT_INLINE void clear_row(const Heads<T>& heads, int head, int position, int features) {
  T* row = heads.row(0, head, position);
  for (int at = threadIdx.x % kLanes; at < features; at += kLanes) row[at * heads.strides[3]] = convert<T>(0.0f);
}

GPURT_INLINE void clear_outside(const Results& results, Range kept, int longest, Divisor heads) {
  u32 skipped = kept.end - kept.begin, rows = (longest - skipped) * heads.value;
  for (u32 row = (blockIdx.x * kThreads + threadIdx.x) / kLanes; row < rows; row += gridDim.x * (kThreads / kLanes)) {
    u32 position = row, head = heads.divide(position);
    if (int(position) >= kept.begin) position += skipped;
    clear_row(results.first, head, position, results.first_features);
    clear_row(results.second, head, position, results.second_features);
    if (results.stats.data && threadIdx.x % kLanes == 0) *results.stats.row(0, head, position) = -infinity();
  }
}

// `first_tiles` gets each sequence's first tile, and then the count of tiles. The totals never fall.
extern "C" __global__ void __launch_bounds__(kThreads)
prepare_packed(u32* first_tiles, Results results, Lengths totals, Divisor heads, u32 sequences, u32 group,
               u32 tile_rows) {
  __shared__ u32 tiles_of_thread[kThreads];
  u32 each = ceil_div(sequences, kThreads), begin = smaller<u32>(threadIdx.x * each, sequences);
  u32 end = smaller(begin + each, sequences);
  auto length = [&](u32 sequence) { return totals.of(sequence + 1) - totals.of(sequence); };
  auto tiles_of = [&](u32 sequence) { return ceil_div(length(sequence) * group, tile_rows); };

  clear_outside(results, {totals.of(0), totals.of(sequences)}, totals.longest, heads);
  if (blockIdx.x > 0) return;
  u32 tiles = 0;
  for (u32 sequence = begin; sequence < end; ++sequence) tiles += tiles_of(sequence);
  tiles_of_thread[threadIdx.x] = tiles;
  __syncthreads();
  tiles = 0;
  for (u32 other = 0; other < threadIdx.x; ++other) tiles += tiles_of_thread[other];
  for (u32 sequence = begin; sequence < end; ++sequence) first_tiles[sequence] = tiles, tiles += tiles_of(sequence);
  if (threadIdx.x == kThreads - 1) first_tiles[sequences] = tiles;
}
