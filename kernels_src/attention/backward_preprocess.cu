// The backward pass's preprocess. It writes each row's RowStats (the log-sum-exp, delta and the dropout seed), in the
// order of the interleaved rows. Eight lanes take one row. Packed sequences are taken as one long one.
#include "attention/sequence.cuh"
#include "gpurt/matrix.cuh"

using T = GPURT_TYPE;
constexpr int kThreads = 256, kLanes = 8;

extern "C" __global__ void __launch_bounds__(kThreads)
backward_preprocess(RowStats* row_stats, Heads<const T> dout, Heads<const T> out, Heads<const float> stats,
                    int features, Problem problem, Divisor tiles) {
  u32 index = blockIdx.x, row = tiles.divide(index) * (kThreads / kLanes) + threadIdx.x / kLanes;
  Extras unused = {};
  Sequence sequence(problem, unused, index);
  Query query = sequence.query(row);
  float stat = query.position < sequence.queries ? *sequence.row_of(stats, query) : -infinity(), delta = 0;
  bool attends = stat != -infinity();

  Matrix<const T> first = {sequence.row_of(dout, query), 0, dout.strides[3]};
  Matrix<const T> second = {sequence.row_of(out, query), 0, out.strides[3]};
  for (int at = threadIdx.x % kLanes * kPerChunk<T>; attends && at < features; at += kLanes * kPerChunk<T>) {
    Chunk<T> a = load_chunk(first, 0, at, features - at), b = load_chunk(second, 0, at, features - at);
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) delta += convert<float>(a.items[i]) * convert<float>(b.items[i]);
  }
#pragma unroll
  for (int lanes = 1; lanes < kLanes; lanes *= 2) delta += shuffle(delta, lane_index() ^ lanes);
  if (threadIdx.x % kLanes || int(row) >= problem.rows()) return;
  row_stats[u64(index) * problem.rows() + row] =
      {attends ? stat : infinity(), delta, sequence.row_seed(query), {query.position}};
}
