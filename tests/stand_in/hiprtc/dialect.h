// Turns the CPU shim's CUDA into the HIP of hiprtc 6.3, so that gpurt's AMD prelude is what gets compiled.
#pragma once

// hiprtc lacks these, so the shim defines them under other names.
#define __shfl_sync stand_in_shfl
#define __shfl_up_sync stand_in_shfl_up
#define __shfl_down_sync stand_in_shfl_down
#define __shfl_xor_sync stand_in_shfl_xor
#define __ballot_sync stand_in_ballot
#define __any_sync stand_in_any
#define __all_sync stand_in_all
#define __syncwarp stand_in_syncwarp
#define __trap stand_in_trap
#include "gpurt/cpu/shim.h"
#undef __shfl_sync
#undef __shfl_up_sync
#undef __shfl_down_sync
#undef __shfl_xor_sync
#undef __ballot_sync
#undef __any_sync
#undef __all_sync
#undef __syncwarp
#undef __trap
#undef __grid_constant__
#undef GPURT_CPU

#define GPURT_STAND_IN 1
#define __HIP_DEVICE_COMPILE__ 1
#define __AMDGCN__ 1

// The kernel starts with one more NOP for each thread that it allows, which host_build.py counts.
#undef __launch_bounds__
#define __launch_bounds__(threads, ...) __attribute__((patchable_function_entry((threads) + 8)))

#define __builtin_trap() gpurt_cpu::fail("it trapped")

inline long long clock64() {
  static thread_local long long cycles;
  return cycles += 1000;
}

inline void __builtin_amdgcn_fence(int, const char*) {}
inline void __builtin_amdgcn_wave_barrier() { stand_in_syncwarp(); }

namespace stand_in {
constexpr gpurt_cpu::Lanes kWholeWave = ~gpurt_cpu::Lanes(0);
}

template <class T>
T __shfl(T value, int lane, int width = warpSize) { return stand_in_shfl(~0u, value, lane, width); }
template <class T>
T __shfl_up(T value, int distance, int width = warpSize) { return stand_in_shfl_up(~0u, value, distance, width); }
template <class T>
T __shfl_down(T value, int distance, int width = warpSize) { return stand_in_shfl_down(~0u, value, distance, width); }
template <class T>
T __shfl_xor(T value, int flipped, int width = warpSize) { return stand_in_shfl_xor(~0u, value, flipped, width); }
inline unsigned long long __ballot(int vote) { return stand_in_ballot(~0u, vote); }
inline int __any(int vote) { return stand_in_any(~0u, vote); }
inline int __all(int vote) { return stand_in_all(~0u, vote); }

// The index wraps around the wave, and a lane that has exited reads as zero.
inline int __builtin_amdgcn_ds_bpermute(int byte_index, int value) {
  int source = unsigned(byte_index) / 4 % warpSize;
  return gpurt_cpu::exchange(stand_in::kWholeWave, value) >> source & 1 ? gpurt_cpu::offer_of<int>(source) : 0;
}

#if defined(__GFX9__)
inline unsigned long __builtin_amdgcn_ballot_w64(bool vote) { return __ballot(vote); }
#include "stand_in/mfma.h"
#else
inline unsigned __builtin_amdgcn_ballot_w32(bool vote) { return __ballot(vote); }
#include "stand_in/wmma.h"
#endif
