// Combines the pieces of the tiles whose keys forward.cu split. A block takes one row of one such tile.
#include "attention/hopper/work.cuh"

constexpr int kThreads = 128;

extern "C" __global__ void __launch_bounds__(kThreads) combine(Results results, Partials partials) {
  int block = blockIdx.x / partials.rows, row = blockIdx.x % partials.rows;
  Query query = results.query(row);
  wait_for_previous_kernel();
  Work work = partials.tiles[block].first;
  int pieces = partials.tiles[block].pieces;
  if (pieces == 0 || query.position >= work.stored) return;
  auto slot = [&](int piece) { return piece == 0 ? work.slot : Partials::slot_of(block + piece, true); };

  for (int feature = threadIdx.x; feature < results.features; feature += kThreads) {
    float top = -3e38f, sum = 0, total = 0;
#pragma unroll 8
    for (int piece = 0; piece < pieces; ++piece) {
      float stat = partials.stat(slot(piece), row), next = fmaxf(top, stat);
      float fade = __expf(top - next), weight = __expf(stat - next);
      top = next, sum = sum * fade + weight, total = total * fade + weight * partials.row(slot(piece), row)[feature];
    }
    Results::row_of(results.out, work, query)[feature] = convert<T>(sum == 0 ? 0 : total / sum);
    if (results.stats.data && feature == 0) *Results::row_of(results.stats, work, query) = top + logf(sum);
  }
}
