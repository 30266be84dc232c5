// The common part of CUDA's 16-bit float interface, over gpurt's own types, for a compiler that lacks it.
// It is macros and not templates, since it follows the user's macros, which often have names such as T and N.
#pragma once

#include "gpurt/numbers.cuh"

// float has enough bits that rounding its sum, product or quotient again equals rounding once.
#define GPURT_HALF_ARITHMETIC(Half, Pair, op, name, pair_name)                                 \
  GPURT_INLINE Half operator op(Half a, Half b) { return float(a) op float(b); }               \
  GPURT_INLINE Pair operator op(Pair a, Pair b) { return {a.x op b.x, a.y op b.y}; }           \
  GPURT_INLINE Half& operator op##=(Half & a, Half b) { return a = a op b; }                   \
  GPURT_INLINE Pair& operator op##=(Pair & a, Pair b) { return a = a op b; }                   \
  GPURT_INLINE Half name(Half a, Half b) { return a op b; }                                    \
  GPURT_INLINE Pair pair_name(Pair a, Pair b) { return a op b; }

#define GPURT_HALF_COMPARISON(Half, op, name)                                                  \
  GPURT_INLINE bool operator op(Half a, Half b) { return float(a) op float(b); }               \
  GPURT_INLINE bool name(Half a, Half b) { return a op b; }

// `word` is how the conversions' names spell the type: half or bfloat16.
#define GPURT_HALF_TYPES(Half, Pair, Own, word)                                                \
  struct Half {                                                                                \
    Own gpurt_value;                                                                           \
    Half() = default;                                                                          \
    GPURT_INLINE Half(float a) : gpurt_value(Own::round(a)) {}                                 \
    template <class gpurt_number, class = decltype(gpurt_number() % 1)>                        \
    GPURT_INLINE Half(gpurt_number a) : gpurt_value(gpurt::convert<Own>(a)) {}                 \
    GPURT_INLINE Half(double a) : gpurt_value(gpurt::convert<Own>(a)) {}                       \
    GPURT_INLINE operator float() const { return gpurt_value.widen(); }                        \
  };                                                                                           \
  struct alignas(4) Pair {                                                                     \
    Half x, y;                                                                                 \
    Pair() = default;                                                                          \
    GPURT_INLINE Pair(Half a, Half b) : x(a), y(b) {}                                          \
  };                                                                                           \
  GPURT_HALF_ARITHMETIC(Half, Pair, +, __hadd, __hadd2)                                        \
  GPURT_HALF_ARITHMETIC(Half, Pair, -, __hsub, __hsub2)                                        \
  GPURT_HALF_ARITHMETIC(Half, Pair, *, __hmul, __hmul2)                                        \
  GPURT_HALF_ARITHMETIC(Half, Pair, /, __hdiv, __h2div)                                        \
  GPURT_HALF_COMPARISON(Half, ==, __heq)                                                       \
  GPURT_HALF_COMPARISON(Half, <, __hlt)                                                        \
  GPURT_HALF_COMPARISON(Half, <=, __hle)                                                       \
  GPURT_HALF_COMPARISON(Half, >, __hgt)                                                        \
  GPURT_HALF_COMPARISON(Half, >=, __hge)                                                       \
  GPURT_INLINE bool operator!=(Half a, Half b) { return !(a == b); }                           \
  GPURT_INLINE bool operator==(Pair a, Pair b) { return a.x == b.x && a.y == b.y; }            \
  GPURT_INLINE bool __hne(Half a, Half b) { return a < b || a > b; }                           \
  GPURT_INLINE bool __hisnan(Half a) { return a != a; }                                        \
  GPURT_INLINE Half operator-(Half a) { return -float(a); }                                    \
  GPURT_INLINE Pair operator-(Pair a) { return {-a.x, -a.y}; }                                 \
  GPURT_INLINE Half __hneg(Half a) { return -a; }                                              \
  GPURT_INLINE Pair __hneg2(Pair a) { return -a; }                                             \
  GPURT_INLINE Half __habs(Half a) { return fabsf(a); }                                        \
  GPURT_INLINE Half __hmax(Half a, Half b) { return fmaxf(a, b); }                             \
  GPURT_INLINE Half __hmin(Half a, Half b) { return fminf(a, b); }                             \
  GPURT_INLINE Half __hfma(Half a, Half b, Half c) { return gpurt::odd_fma(a, b, c); }         \
  GPURT_INLINE Pair __hfma2(Pair a, Pair b, Pair c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
  GPURT_INLINE Half hexp(Half a) { return expf(a); }                                           \
  GPURT_INLINE Half hlog(Half a) { return logf(a); }                                           \
  GPURT_INLINE Half hsqrt(Half a) { return sqrtf(a); }                                         \
  GPURT_INLINE Half hrsqrt(Half a) { return 1 / sqrtf(a); }                                    \
  GPURT_INLINE Half __float2##word(float a) { return a; }                                      \
  GPURT_INLINE Half __float2##word##_rn(float a) { return a; }                                 \
  GPURT_INLINE Half __int2##word##_rn(int a) { return a; }                                     \
  GPURT_INLINE float __##word##2float(Half a) { return a; }                                    \
  GPURT_INLINE unsigned short __##word##_as_ushort(Half a) { return a.gpurt_value.bits; }      \
  GPURT_INLINE Half __ushort_as_##word(unsigned short a) { return gpurt::bit_cast<Half>(a); }  \
  GPURT_INLINE short __##word##_as_short(Half a) { return a.gpurt_value.bits; }                \
  GPURT_INLINE Half __short_as_##word(short a) { return gpurt::bit_cast<Half>(a); }            \
  GPURT_INLINE Pair make_##word##2(Half a, Half b) { return {a, b}; }                          \
  GPURT_INLINE Pair __halves2##word##2(Half a, Half b) { return {a, b}; }                      \
  GPURT_INLINE Pair __##word##2##word##2(Half a) { return {a, a}; }                            \
  GPURT_INLINE Pair __float2##word##2_rn(float a) { return {a, a}; }                           \
  GPURT_INLINE Pair __floats2##word##2_rn(float a, float b) { return {a, b}; }                 \
  GPURT_INLINE Pair __float22##word##2_rn(float2 a) { return {float(a.x), float(a.y)}; }       \
  GPURT_INLINE float2 __##word##22float2(Pair a) { return make_float2(a.x, a.y); }             \
  GPURT_INLINE Half __low2##word(Pair a) { return a.x; }                                       \
  GPURT_INLINE Half __high2##word(Pair a) { return a.y; }                                      \
  GPURT_INLINE float __low2float(Pair a) { return a.x; }                                       \
  GPURT_INLINE float __high2float(Pair a) { return a.y; }

namespace gpurt {

// a * b + c, rounded to odd, so that rounding it to 16 bits equals rounding once. The product is exact.
GPURT_INLINE double odd_fma(float a, float b, float c) {
  double product = double(a) * b, sum = product + c, from_c = sum - product;
  double error = (product - (sum - from_c)) + (c - from_c);
  if (!(error < 0 || error > 0)) return sum;
  return bit_cast<double>((bit_cast<u64>(sum) - ((error < 0) != (sum < 0))) | 1);
}

}  // namespace gpurt
