// The scalar types of <cuda_fp8.h> where there is no CUDA toolkit. Like NVIDIA's, they saturate.
#pragma once

#include "gpurt/dialect/bf16.h"

#define GPURT_FP8_TYPE(Name, Own)                                                   \
  struct Name {                                                                     \
    unsigned char __x;                                                              \
    Name() = default;                                                               \
    explicit GPURT_INLINE Name(float a) : __x(Own::saturate(a).bits) {}             \
    explicit GPURT_INLINE operator float() const { return Own{__x}.widen(); }       \
  };

#define __CUDA_FP8_TYPES_EXIST__
GPURT_FP8_TYPE(__nv_fp8_e4m3, gpurt::e4m3fn)
GPURT_FP8_TYPE(__nv_fp8_e5m2, gpurt::e5m2)
