// Each block loads a tile by TMA, and writes the transpose of its partner's, straight from the partner's shared memory.
#include <cooperative_groups.h>
#include <cuda.h>

#include <cuda/barrier>
#include <cuda/ptx>

using Barrier = cuda::barrier<cuda::thread_scope_block>;

extern "C" __global__ void transpose(const __grid_constant__ CUtensorMap input, float* out, int rows, int columns) {
  alignas(128) __shared__ float tile[TILE][TILE];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ Barrier loaded;
  auto cluster = cooperative_groups::this_cluster();

  if (threadIdx.x == 0) {
    init(&loaded, 1);
    cuda::ptx::fence_proxy_async();  // TMA must see the initialised barrier.
    int corner[] = {int(blockIdx.x * TILE), int(blockIdx.y * TILE)};  // Coordinates start from the last axis.
    cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, tile, &input, corner,
                                    cuda::device::barrier_native_handle(loaded));
    loaded.wait(cuda::device::barrier_arrive_tx(loaded, 1, sizeof tile));
  }
  cluster.sync();

  const float* theirs = cluster.map_shared_rank(&tile[0][0], cluster.block_rank() ^ 1);
  for (int i = threadIdx.x; i < TILE * TILE; i += blockDim.x) {
    int row = blockIdx.y * TILE + i % TILE, column = (blockIdx.x ^ 1) * TILE + i / TILE;
    if (row < rows && column < columns) out[column * rows + row] = theirs[i % TILE * TILE + i / TILE];
  }
  cluster.sync();  // A block's shared memory must outlive its partner's reads.
}
