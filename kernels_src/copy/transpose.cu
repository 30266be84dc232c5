// A copy whose first axis is the target's fastest, and whose second is the source's. A block turns
// squares of those two axes round in shared memory, so that both its reads and its writes are contiguous.
#include "gpurt/elementwise.cuh"

using namespace gpurt;

using To = GPURT_TO;
constexpr int kSide = GPURT_SIDE, kRowStep = kElementwiseThreads / kSide;

GPURT_ELEMENTWISE transpose(Shape shape, Strided<To> to, Strided<const GPURT_SOURCE> from) {
  __shared__ To square[kSide][kSide + larger<int>(4 / sizeof(To), 1)];  // an odd number of banks wide
  int fast = threadIdx.x % kSide;

  for (u64 item = blockIdx.x; item < shape.items; item += gridDim.x) {
    Position corner =
        shape.locate(item, (shape.extents[0] + kSide - 1) / kSide, (shape.extents[1] + kSide - 1) / kSide);
    corner.on[0] *= kSide, corner.on[1] *= kSide;
    int width = smaller<i64>(shape.extents[0] - corner.on[0], kSide);
    int height = smaller<i64>(shape.extents[1] - corner.on[1], kSide);
    auto source = from.at(corner) + fast * from.strides[1];
    auto target = to.at(corner) + fast * to.strides[0];

#pragma unroll
    for (int i = 0, slow = threadIdx.x / kSide; i < kSide / kRowStep; ++i, slow += kRowStep) {
      if (slow < width && fast < height) square[slow][fast] = convert<To>(source[slow * from.strides[0]]);
    }
    __syncthreads();
#pragma unroll 4
    for (int slow = threadIdx.x / kSide; slow < height; slow += kRowStep) {
      if (fast < width) target[slow * to.strides[1]] = square[fast][slow];
    }
    __syncthreads();
  }
}
