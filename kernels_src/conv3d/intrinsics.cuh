// Instructions that only some devices have, each with a substitute for the others.
#pragma once

#include "gpurt/prelude.cuh"

namespace gpurt {

// Like copy_async, but through the L1 cache, for chunks that the block will soon read again.
GPURT_INLINE void copy_async_cached(void* to, const void* from, bool present) {
#if __CUDA_ARCH__ >= 800
  asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"
               "cp.async.ca.shared.global.L2::128B [%0], [%1], 16, absent; }"
               :: "r"(shared_address(to)), "l"(from), "r"(u32(present)) : "memory");
#else
  if constexpr (kHasAsyncCopies) copy_async(to, from, present);
#endif
}

// convert<float> of each element, in one instruction where it can.
template <class T, int kCount>
GPURT_INLINE Vector<float, kCount> widen_all(Vector<T, kCount> values) {
  Vector<float, kCount> wide;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (is_same<T, bf16> && kCount > 1) {
      u32 pair = bit_cast<Vector<u32, kCount / 2>>(values).items[i / 2];
      wide.items[i] = bit_cast<float>(i % 2 ? pair & 0xffff0000 : pair << 16);
#if defined(__AMDGCN__)
    } else if constexpr (is_same<T, f16>) {
      wide.items[i] = bit_cast<_Float16>(values.items[i]);
#elif __CUDA_ARCH__
    } else if constexpr (is_same<T, f16>) {
      asm("cvt.f32.f16 %0, %1;" : "=f"(wide.items[i]) : "h"(values.items[i].bits));
#endif
    } else {
      wide.items[i] = convert<float>(values.items[i]);
    }
  }
  return wide;
}

}  // namespace gpurt
