#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

namespace cg = cooperative_groups;

extern "C" __global__ void normalize(float* values, float* total) {
  cg::grid_group grid = cg::this_grid();
  auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  float sum = cg::reduce(warp, values[grid.thread_rank()], cg::plus<float>());
  if (warp.thread_rank() == 0) atomicAdd(total, sum);
  grid.sync();
  values[grid.thread_rank()] /= *total;
}
