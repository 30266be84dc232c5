// CUDA's warp operations on AMD GPUs. ROCm 6 lacks them, and ROCm 7's refuse a 32-bit mask, so macros rename them.
// A wave runs in lockstep, so a shuffle needs no mask.
#pragma once

#include "gpurt/basics.cuh"

#define __shfl_sync gpurt_shfl_sync
#define __shfl_up_sync gpurt_shfl_up_sync
#define __shfl_down_sync gpurt_shfl_down_sync
#define __shfl_xor_sync gpurt_shfl_xor_sync
#define __ballot_sync gpurt_ballot_sync
#define __any_sync gpurt_any_sync
#define __all_sync gpurt_all_sync
#define __syncwarp gpurt_syncwarp
#define __trap gpurt_trap
#define __grid_constant__

namespace gpurt {

// Passes each 32-bit word of a value of any type through `move`.
template <class T, class Move>
GPURT_INLINE T move_words(T value, Move move) {
  int words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof(T));
  for (int& word : words) word = move(word);
  __builtin_memcpy(static_cast<void*>(&value), words, sizeof(T));
  return value;
}

}  // namespace gpurt

template <class T>
GPURT_INLINE T __shfl_sync(gpurt::u64, T value, int lane, int width = warpSize) {
  return gpurt::move_words(value, [=](int word) { return __shfl(word, lane, width); });
}
template <class T>
GPURT_INLINE T __shfl_up_sync(gpurt::u64, T value, int distance, int width = warpSize) {
  return gpurt::move_words(value, [=](int word) { return __shfl_up(word, distance, width); });
}
template <class T>
GPURT_INLINE T __shfl_down_sync(gpurt::u64, T value, int distance, int width = warpSize) {
  return gpurt::move_words(value, [=](int word) { return __shfl_down(word, distance, width); });
}
template <class T>
GPURT_INLINE T __shfl_xor_sync(gpurt::u64, T value, int flipped, int width = warpSize) {
  return gpurt::move_words(value, [=](int word) { return __shfl_xor(word, flipped, width); });
}

// These are templates so that a source's own definitions, which older releases needed, take precedence.
template <class = void>
GPURT_INLINE gpurt::u64 __ballot_sync(gpurt::u64 mask, bool vote) {
  return __ballot(vote) & (mask == 0xffffffffu ? ~0ull : mask);  // CUDA's full mask means the whole wave.
}
template <class = void>
GPURT_INLINE bool __any_sync(gpurt::u64 mask, bool vote) { return __ballot_sync(mask, vote); }
template <class = void>
GPURT_INLINE bool __all_sync(gpurt::u64 mask, bool vote) { return !__ballot_sync(mask, !vote); }

template <class = void>
GPURT_INLINE void __trap() { __builtin_trap(); }

template <class = void>
GPURT_INLINE void __syncwarp(gpurt::u64 = ~0ull) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
