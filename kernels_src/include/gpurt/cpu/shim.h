// The CUDA dialect for a host C++ compiler: keywords, vector types, warp operations and atomics.
#pragma once

#include <math.h>
#include <stdio.h>

#include "gpurt/cpu/fibers.h"

// A kernel starts with NOPs, which tell it from the library's other functions whatever its linkage.
#define __global__ __attribute__((patchable_function_entry(8), used))
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __shared__ thread_local
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// The host reads those NOPs from this function, and finds variables from its address. Its name has the warp size.
#if GPURT_CPU == 32
extern "C" __global__ __attribute__((visibility("default"))) void gpurt_anchor_32() {}
#else
extern "C" __global__ __attribute__((visibility("default"))) void gpurt_anchor_64() {}
#endif

#define GPURT_VECTOR_TYPES(name, T)                                          \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                         \
  struct name##3 { T x, y, z; };                                             \
  struct alignas(4 * sizeof(T) < 16 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }         \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
GPURT_VECTOR_TYPES(char, signed char)
GPURT_VECTOR_TYPES(uchar, unsigned char)
GPURT_VECTOR_TYPES(short, short)
GPURT_VECTOR_TYPES(ushort, unsigned short)
GPURT_VECTOR_TYPES(int, int)
GPURT_VECTOR_TYPES(uint, unsigned)
GPURT_VECTOR_TYPES(longlong, long long)
GPURT_VECTOR_TYPES(ulonglong, unsigned long long)
GPURT_VECTOR_TYPES(float, float)
GPURT_VECTOR_TYPES(double, double)

namespace gpurt_cpu {

inline int lane() { return thread_rank() % warpSize; }

// CUDA's full mask means the whole warp at either size.
inline Lanes lanes_of(Lanes mask) { return mask == 0xffffffffu ? ~Lanes(0) : mask; }

template <class T>
T shuffle(Lanes mask, T value, int source, bool in_range) {
  Lanes partners = exchange(lanes_of(mask), value);
  return in_range && partners >> source & 1 ? offer_of<T>(source) : value;
}

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Fibers switch only at barriers, so a plain update is atomic.
template <class T, class Value>
T replace(T* address, Value value) {
  T old = *address;
  *address = T(value);
  return old;
}

}  // namespace gpurt_cpu

inline void __syncthreads() { gpurt_cpu::suspend(gpurt_cpu::Fiber::at_barrier); }
inline void __syncwarp(gpurt_cpu::Lanes mask = ~0u) { gpurt_cpu::exchange(gpurt_cpu::lanes_of(mask), 0); }
inline void __threadfence() {}
inline void __threadfence_block() {}
[[noreturn]] inline void __trap() { gpurt_cpu::fail("it called __trap()"); }

// It takes the place of the C library's, which would abort the process.
extern "C" inline void __assert_fail(const char* condition, const char* file, unsigned line, const char*) noexcept {
  static char message[512];
  snprintf(message, sizeof message, "%s:%u: assert(%s) failed", file, line, condition);
  gpurt_cpu::fail(message);
}

template <class T>
T __shfl_sync(gpurt_cpu::Lanes mask, T value, int lane, int width = warpSize) {
  return gpurt_cpu::shuffle(mask, value, (gpurt_cpu::lane() & -width) | (lane & (width - 1)), true);
}
template <class T>
T __shfl_up_sync(gpurt_cpu::Lanes mask, T value, int distance, int width = warpSize) {
  return gpurt_cpu::shuffle(mask, value, gpurt_cpu::lane() - distance, gpurt_cpu::lane() % width >= distance);
}
template <class T>
T __shfl_down_sync(gpurt_cpu::Lanes mask, T value, int distance, int width = warpSize) {
  return gpurt_cpu::shuffle(mask, value, gpurt_cpu::lane() + distance, gpurt_cpu::lane() % width + distance < width);
}
template <class T>
T __shfl_xor_sync(gpurt_cpu::Lanes mask, T value, int flipped, int width = warpSize) {
  int source = gpurt_cpu::lane() ^ flipped;
  return gpurt_cpu::shuffle(mask, value, source, source / width <= gpurt_cpu::lane() / width);
}
inline gpurt_cpu::Lanes __ballot_sync(gpurt_cpu::Lanes mask, bool vote) {
  gpurt_cpu::Lanes partners = gpurt_cpu::exchange(gpurt_cpu::lanes_of(mask), vote), votes = 0;
  for (int lane = 0; lane < warpSize; ++lane) {
    if (partners >> lane & 1) votes |= gpurt_cpu::Lanes(gpurt_cpu::offer_of<bool>(lane)) << lane;
  }
  return votes;
}
inline bool __any_sync(gpurt_cpu::Lanes mask, bool vote) { return __ballot_sync(mask, vote); }
inline bool __all_sync(gpurt_cpu::Lanes mask, bool vote) { return !__ballot_sync(mask, !vote); }

// A NaN loses to a number, as on a GPU.
template <class A, class B> auto min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B> auto max(A a, B b) { return b > a || a != a ? b : a; }

template <class T, class V> T atomicAdd(T* at, V value) { return gpurt_cpu::replace(at, *at + T(value)); }
template <class T, class V> T atomicSub(T* at, V value) { return gpurt_cpu::replace(at, *at - T(value)); }
template <class T, class V> T atomicMin(T* at, V value) { return gpurt_cpu::replace(at, min(*at, T(value))); }
template <class T, class V> T atomicMax(T* at, V value) { return gpurt_cpu::replace(at, max(*at, T(value))); }
template <class T, class V> T atomicAnd(T* at, V value) { return gpurt_cpu::replace(at, *at & value); }
template <class T, class V> T atomicOr(T* at, V value) { return gpurt_cpu::replace(at, *at | value); }
template <class T, class V> T atomicXor(T* at, V value) { return gpurt_cpu::replace(at, *at ^ value); }
template <class T, class V> T atomicExch(T* at, V value) { return gpurt_cpu::replace(at, value); }
template <class T, class U, class V>
T atomicCAS(T* at, U expected, V value) { return gpurt_cpu::replace(at, *at == T(expected) ? T(value) : *at); }
inline unsigned atomicInc(unsigned* at, unsigned last) { return gpurt_cpu::replace(at, *at >= last ? 0 : *at + 1); }
template <class = void>
unsigned atomicDec(unsigned* at, unsigned last) { return gpurt_cpu::replace(at, !*at || *at > last ? last : *at - 1); }

template <class T> T __ldg(const T* at) { return *at; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __float_as_int(float value) { return gpurt_cpu::same_bits<int>(value); }
inline unsigned __float_as_uint(float value) { return gpurt_cpu::same_bits<unsigned>(value); }
inline float __int_as_float(int bits) { return gpurt_cpu::same_bits<float>(bits); }
inline float __uint_as_float(unsigned bits) { return gpurt_cpu::same_bits<float>(bits); }

// Macros, because the C library declares some of these names without exporting them.
#define __expf expf
#define __logf logf
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __fmaf_rn fmaf
#define __fdividef(a, b) (float(a) / float(b))
#define rsqrtf(x) (1.0f / sqrtf(x))
