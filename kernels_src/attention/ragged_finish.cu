// Completes a result of a ragged cuDNN graph, which leaves alone the rows that lie in no sequence. It can also copy the
// result out of scratch, and add up each group of heads on the way. Eight lanes take a position in `block_heads` heads.
#include "attention/ragged.cuh"
#include "gpurt/matrix.cuh"

using T = GPURT_TYPE;
constexpr int kThreads = 256, kLanes = 8;

// The source is scratch, whose rows are whole, aligned chunks unless they are stats. No branch separates the loads of
// whole chunks, so several are in flight at once.
GPURT_INLINE Chunk<T> group_sum(const Heads<const T>& source, const T* first_row, int group, int at, int count) {
  if (count < kPerChunk<T>) return load_chunk<T>({first_row, 0, source.strides[3]}, 0, at, count);
  float sums[kPerChunk<T>] = {};
#pragma unroll 4
  for (int member = 0; member < group; ++member) {
    const T* first = first_row + member * source.strides[1] + at;
    Chunk<T> chunk = bit_cast<Chunk<T>>(*reinterpret_cast<const Chunk<u32>*>(first));
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) sums[i] += convert<float>(chunk.items[i]);
  }
  return make_chunk<T>([&](int i) { return sums[i]; });
}

// Rows in no sequence get `filler`. If `stats` is given, so do rows whose stat is minus infinity.
extern "C" __global__ void __launch_bounds__(kThreads)
ragged_finish(Heads<T> to, Heads<const T> source, Heads<const float> stats, RaggedSequences sequences, float filler,
              int features, int group, int block_heads, Divisor tiles, Divisor head_blocks) {
  u32 batch = blockIdx.x;
  int position = tiles.divide(batch) * (kThreads / kLanes) + threadIdx.x / kLanes;
  int first_head = head_blocks.divide(batch) * block_heads;
  if (position >= sequences.own.longest) return;
  bool is_held = sequences.holds(batch, position), is_in_place = to.data == source.data;
  if (is_held && is_in_place && !stats.data) return;

  Chunk<T> filled = make_chunk<T>([&](int) { return filler; });
  for (int head = first_head; head < first_head + block_heads; ++head) {
    bool is_kept = is_held && !(stats.data && *stats.row(batch, head, position) == -infinity());
    if (is_kept && is_in_place) continue;
    const T* first_row = source.row(batch, head * group, position);
    Matrix<T> target = {to.row(batch, head, position), 0, to.strides[3]};
    for (int at = threadIdx.x % kLanes * kPerChunk<T>; at < features; at += kLanes * kPerChunk<T>) {
      int count = features - at;
      store_chunk(target, 0, at, is_kept ? group_sum(source, first_row, group, at, count) : filled, count);
    }
  }
}
