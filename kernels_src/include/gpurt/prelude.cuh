// The header that every gpurt kernel starts from. It uses no standard header, since run-time compilers ship none.
//
// Each vendor's prelude provides the same names:
//   kWarpSize, shuffle, shuffle_up, first_lane     the warp
//   copy_async, commit_copies, wait_for_copies     16-byte copies from global to shared memory, if kHasAsyncCopies
//   round_pair                                     two floats to a 16-bit type, by the fastest means
//   saturate_pair                                  the same to an fp8 type, saturating
//   widen_pair                                     two small floats to a wider type
#pragma once

#include "gpurt/numbers.cuh"

#if defined(GPURT_CPU)
#include "gpurt/vendor/cpu.cuh"
#elif defined(__AMDGCN__)
#include "gpurt/vendor/hip.cuh"
#else
#include "gpurt/vendor/cuda.cuh"
#endif

namespace gpurt {

GPURT_INLINE int lane_index() { return threadIdx.x % kWarpSize; }
GPURT_INLINE int warp_index() { return threadIdx.x / kWarpSize; }

template <class T>
GPURT_INLINE Vector<T, 2> narrow_pair(float first, float second) {
  if constexpr (is_same<T, float>) {
    return {first, second};
  } else {
    return round_pair<T>(first, second);
  }
}

// A chunk whose i-th element is value(i), rounded.
template <class T, class Value>
GPURT_INLINE Chunk<T> make_chunk(Value value) {
  Vector<Vector<T, 2>, kPerChunk<T> / 2> pairs;
#pragma unroll
  for (int i = 0; i < kPerChunk<T> / 2; ++i) pairs.items[i] = narrow_pair<T>(value(2 * i), value(2 * i + 1));
  return bit_cast<Chunk<T>>(pairs);
}

// The block's dynamic shared memory, laid out as a `Layout`.
template <class Layout>
GPURT_INLINE Layout& shared_memory() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

}  // namespace gpurt
