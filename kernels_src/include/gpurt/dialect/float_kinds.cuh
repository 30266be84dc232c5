// Tells launches which of the vendors' types hold small floats. It follows the user's source, which may include them.
#pragma once

#undef kind
#define GPURT_KIND(Type, letter) template <> constexpr unsigned gpurt_signature::kind<Type> = gpurt_signature::letter;

// Declaring a struct again is harmless, and not every release has all of them.
#define GPURT_STRUCT_KIND(Type, letter) \
  struct Type;                          \
  GPURT_KIND(Type, letter)

#if defined(__CUDA_FP16_TYPES_EXIST__) || defined(__HIPCC_RTC__)
GPURT_KIND(__half, gpurt_float16)
GPURT_STRUCT_KIND(__half2, gpurt_float16)
#endif

#if defined(__FLT16_MAX__) && !defined(__CUDACC_RTC__)
GPURT_KIND(_Float16, gpurt_float16)
#endif

#ifdef __CUDA_BF16_TYPES_EXIST__
GPURT_KIND(__nv_bfloat16, gpurt_bfloat16)
GPURT_STRUCT_KIND(__nv_bfloat162, gpurt_bfloat16)
#endif

#ifdef __HIPCC_RTC__
GPURT_STRUCT_KIND(hip_bfloat16, gpurt_bfloat16)
GPURT_STRUCT_KIND(__hip_bfloat16, gpurt_bfloat16)
#endif

#ifdef __CUDA_FP8_TYPES_EXIST__
GPURT_STRUCT_KIND(__nv_fp8_e4m3, gpurt_e4m3fn)
GPURT_STRUCT_KIND(__nv_fp8x2_e4m3, gpurt_e4m3fn)
GPURT_STRUCT_KIND(__nv_fp8x4_e4m3, gpurt_e4m3fn)
GPURT_STRUCT_KIND(__nv_fp8_e5m2, gpurt_e5m2)
GPURT_STRUCT_KIND(__nv_fp8x2_e5m2, gpurt_e5m2)
GPURT_STRUCT_KIND(__nv_fp8x4_e5m2, gpurt_e5m2)
GPURT_STRUCT_KIND(__nv_fp8_e8m0, gpurt_e8m0fnu)
GPURT_STRUCT_KIND(__nv_fp8x2_e8m0, gpurt_e8m0fnu)
GPURT_STRUCT_KIND(__nv_fp8x4_e8m0, gpurt_e8m0fnu)
#endif
