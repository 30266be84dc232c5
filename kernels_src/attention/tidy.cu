// Copies rows for cuDNN, or its results back, with zeros past each length. They may be copied onto themselves.
// It serves the stats too, which have one feature, and the lengths, which it clips. Eight lanes take a row.
#include "attention/problem.cuh"
#include "gpurt/matrix.cuh"

using T = GPURT_TYPE;
constexpr int kThreads = 256, kLanes = 8;

// Rows past the length get `filler`, and so do those whose stat, if there are `stats`, is minus infinity.
// If the other side's length is zero, so is this one's.
extern "C" __global__ void __launch_bounds__(kThreads)
tidy(Heads<T> to, Heads<const T> from, Heads<const float> stats, Lengths lengths, Lengths others, int* clipped,
     float filler, int features, Divisor tiles, Divisor heads) {
  u32 batch = blockIdx.x;
  int position = tiles.divide(batch) * (kThreads / kLanes) + threadIdx.x / kLanes, head = heads.divide(batch);
  int length = others.of(batch) ? lengths.of(batch) : 0;
  if (clipped && head == 0 && position == 0) clipped[batch] = length;
  if (position >= lengths.longest) return;
  bool is_kept = position < length && !(stats.data && *stats.row(batch, head, position) == -infinity());
  if (is_kept && to.data == from.data) return;

  Matrix<const T> source = {from.row(batch, head, position), 0, from.strides[3]};
  Matrix<T> target = {to.row(batch, head, position), 0, to.strides[3]};
  for (int at = threadIdx.x % kLanes * kPerChunk<T>; at < features; at += kLanes * kPerChunk<T>) {
    Chunk<T> chunk = is_kept ? load_chunk(source, 0, at, features - at) : make_chunk<T>([&](int) { return filler; });
    store_chunk(target, 0, at, chunk, features - at);
  }
}
