// Copies rows into or out of cuDNN's operands, and overwrites those past each sequence's length. The copy may be in
// place. It also serves the stats, which have one feature, and writes the clipped lengths. Eight lanes take a row.
#include "attention/problem.cuh"
#include "gpurt/matrix.cuh"

using T = GPURT_TYPE;
constexpr int kThreads = 256, kLanes = 8;

// Rows past the length get `filler`. If `stats` is given, so do rows whose stat is minus infinity. A sequence whose
// other side (keys or queries) is empty counts as empty too.
extern "C" __global__ void __launch_bounds__(kThreads)
copy_masked_rows(Heads<T> to, Heads<const T> from, Heads<const float> stats, Lengths lengths, Lengths other_lengths,
                 int* clipped, float filler, int features, Divisor tiles, Divisor heads) {
  u32 batch = blockIdx.x;
  int position = tiles.divide(batch) * (kThreads / kLanes) + threadIdx.x / kLanes, head = heads.divide(batch);
  int length = other_lengths.of(batch) ? lengths.of(batch) : 0;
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
