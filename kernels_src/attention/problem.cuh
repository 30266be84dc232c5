// What all of attention's kernels share. gpurt/ops/attention/structs.py packs the structs.
#pragma once

#include "gpurt/divisor.cuh"
#include "gpurt/integers.cuh"
#include "gpurt/prelude.cuh"
#include "gpurt/vendor/fast_math.cuh"

using namespace gpurt;

constexpr float kLog2E = 1.4426950408889634f;

GPURT_INLINE float infinity() { return bit_cast<float>(0x7f800000); }

#if __CUDA_ARCH__
GPURT_INLINE float max_float(float a, float b) { return fmaxf(a, b); }
GPURT_INLINE float natural_log(float x) { return logf(x); }
#else
GPURT_INLINE float max_float(float a, float b) { return __builtin_fmaxf(a, b); }
GPURT_INLINE float natural_log(float x) { return __builtin_logf(x); }
#endif

// The softcap's tanh, to a few ulps and with no branch. The cap multiplies its error, so tanh.approx is too coarse.
GPURT_INLINE float accurate_tanh(float x) {
  // Near zero the exponential form cancels, so a minimax polynomial serves up to 0.6.
  float square = x * x;
  float series = -0.333325975f + square * (0.133131166f + square * (-0.0522118027f + square * 0.0156126265f));
  return square < 0.36f ? x + x * square * series : 1 - 2 * fast_reciprocal(1 + fast_exp2(2 * kLog2E * x));
}

// Indexed (batch, head, position, feature).
template <class Element>
struct Heads {
  Element* data;
  i64 strides[4];

  GPURT_INLINE Element* row(i64 batch, i64 head, i64 position) const {
    return data + batch * strides[0] + head * strides[1] + position * strides[2];
  }
};

struct Lengths {
  const void* data;  // null if every length is `longest`
  i64 stride;
  IntegerType type;
  int longest;

  GPURT_INLINE int of(int batch) const { return data ? read_integer(data, type, batch * stride, 0, longest) : longest; }
};

struct PageTable {
  const void* data;
  i64 strides[2];
  IntegerType type;
  u32 pages;
  Divisor page_size;
};

struct Range {
  int begin, end;
};

struct Query {
  int head, position;
};
