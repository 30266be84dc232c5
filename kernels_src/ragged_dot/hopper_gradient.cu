// The weight gradient of a ragged dot on Hopper.
#include "ragged_dot/hopper_gradient.cuh"

GPURT_PERSISTENT(kCluster)
ragged_dot(const __grid_constant__ TensorMap lhs, const __grid_constant__ TensorMap rhs,
           const __grid_constant__ TensorMap out, const __grid_constant__ Problem problem) {
  auto& block = shared_memory<SharedWith<0>>();
  if (threadIdx.x == 0) prefetch(lhs), prefetch(rhs);

  auto produce = [&] {
    block.produce(problem.schedule(), *problem.tile_counter,
                  [&](GradientTile tile) { return Loader<true, true>{lhs, rhs, tile, problem.out_tile(tile)}; });
  };
  block.run<232>(produce, [] {}, [&](auto consumer) GPURT_INLINED { multiply_tiles(block, consumer, problem, out); });
}
