// Integer types, small traits and arithmetic.
#pragma once

#define GPURT_INLINE __device__ inline __attribute__((always_inline))
#define GPURT_INLINED __attribute__((always_inline))  // for a lambda too long for the compiler to inline unasked
#define GPURT_CONSTEXPR __host__ __device__ constexpr

namespace gpurt {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool kFirst, class A, class B>
struct Selection {
  using Type = A;
};
template <class A, class B>
struct Selection<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Select = typename Selection<kFirst, A, B>::Type;

// Which axis of a matrix operand is contiguous: k, which is summed over, or m or n.
enum class Major { k, mn };

// `N` adjacent elements that move as one access.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T items[N];
};

constexpr int kChunkBytes = 16;  // the widest access of one thread
template <class T>
constexpr int kPerChunk = kChunkBytes / sizeof(T);
template <class T>
using Chunk = Vector<T, kPerChunk<T>>;

template <class To, class From>
GPURT_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both = {value};
  return both.to;
}

template <class T>
GPURT_CONSTEXPR T smaller(T a, T b) { return a < b ? a : b; }
template <class T>
GPURT_CONSTEXPR T larger(T a, T b) { return a < b ? b : a; }
template <class T>
GPURT_CONSTEXPR T clamp(T value, T low, T high) { return smaller(larger(value, low), high); }

// The arguments are unsigned, so that the sum cannot overflow for any int.
GPURT_CONSTEXPR u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

}  // namespace gpurt
