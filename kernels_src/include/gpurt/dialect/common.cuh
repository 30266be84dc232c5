// What a user's kernel has on every device without including anything. docs/kernels.md describes the dialect.
// It comes before the user's macros, so that a macro named T or N cannot rewrite gpurt's templates.
#pragma once

#include "gpurt/numbers.cuh"
#include "gpurt/signature.cuh"

#ifdef __AMDGCN__
#include "gpurt/dialect/hip_warps.cuh"
#endif

#ifndef INFINITY
#define INFINITY __builtin_bit_cast(float, 0x7f800000u)
#define NAN __builtin_bit_cast(float, 0x7fc00000u)
#endif

// libcu++ defines these and the limits of the types again, with the same values and in other words.
#if defined(__CUDACC_RTC__) && __has_include(<cuda/std/cmath>)
#pragma nv_diag_suppress bad_macro_redef
#endif

namespace gpurt_signature {

template <> constexpr unsigned kind<gpurt::f16> = gpurt_float16;
template <> constexpr unsigned kind<gpurt::bf16> = gpurt_bfloat16;
template <> constexpr unsigned kind<gpurt::e4m3fn> = gpurt_e4m3fn;
template <> constexpr unsigned kind<gpurt::e4m3fnuz> = gpurt_e4m3fnuz;
template <> constexpr unsigned kind<gpurt::e5m2> = gpurt_e5m2;
template <> constexpr unsigned kind<gpurt::e5m2fnuz> = gpurt_e5m2fnuz;
template <> constexpr unsigned kind<gpurt::e8m0fnu> = gpurt_e8m0fnu;
template <class T, int N>
constexpr unsigned kind<gpurt::Vector<T, N>> = gpurt::is_small_float<T> ? kind<T> : 'V';

// The address of a kernel as a type. Naming it instantiates a template, and two can be compared.
template <auto kKernel>
struct Instance {};

// Its symbol holds the kernel's own, and so shows whether a name leads to a function with C linkage.
template <auto kKernel>
__device__ char gpurt_linkage;

// Counts from 1, and gives 0 if `Wanted` is not among `All`.
template <class Wanted, class... All>
constexpr unsigned position() {
  unsigned index = 0, found = 0;
  ((++index, found = gpurt::is_same<Wanted, All> ? index : found), ...);
  return found;
}

}  // namespace gpurt_signature
