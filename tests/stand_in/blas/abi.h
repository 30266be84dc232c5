// The values and layouts of hipBLAS's and hipBLASLt's C interfaces. test_blas.py uses hip-python's.
#pragma once

#include <cstddef>
#include <cstdint>

enum class Result {
  success = 0,
  not_initialized = 1,
  invalid_value = 3,
  execution_failed = 5,
  internal_error = 6,
  not_supported = 7,
  handle_is_null = 9,
  invalid_enum = 10,
};

enum class Type {
  f32 = 0,
  f64 = 1,
  f16 = 2,
  c64 = 4,
  c128 = 5,
  bf16 = 14,
  e4m3 = 28,
  e5m2 = 29,
  unset = 255,
  e4m3fnuz = 1000,
  e5m2fnuz = 1001,
};

enum class Op { none = 111, transpose = 112, conjugate_transpose = 113 };
enum class Compute { f32 = 2, f64 = 7 };
enum class Epilogue { none = 1, relu = 2, bias = 4, relu_bias = 6, gelu = 32, gelu_bias = 36 };

enum class DescAttribute { op_a, op_b, epilogue, bias, bias_type, a_scale, b_scale, c_scale, d_scale };
enum class LayoutAttribute { batch_count, batch_stride };

constexpr int kGemmDefault = 160, kDefaultMath = 0, kPreferMaxWorkspace = 1;

struct Algorithm {
  uint64_t problem, index;  // opaque to callers
  size_t max_workspace_bytes;
};

struct HeuristicResult {
  Algorithm algorithm;
  size_t workspace_bytes;
  Result state;
  float waves;
  int reserved[4];
};
static_assert(sizeof(Algorithm) == 24 && sizeof(HeuristicResult) == 56);
