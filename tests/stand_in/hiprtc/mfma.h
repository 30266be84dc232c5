// The 16 x 16 matrix instructions of CDNA, lane by lane.
//
// With n elements to a lane, element e of lane l is A[l % 16][n (l / 16) + e] and B[n (l / 16) + e][l % 16].
// Accumulator r of lane l is D[4 (l / 16) + r][l % 16].
#pragma once

#include "stand_in/formats.h"

namespace stand_in {

typedef float Floats __attribute__((vector_size(16)));
typedef short Shorts __attribute__((vector_size(8)));
typedef _Float16 Halves __attribute__((vector_size(8)));

// A lane's eight bytes of one operand. Each lane decodes its own, once, for the whole wave.
template <class F>
struct Fragment {
  static constexpr int kElements = 64 / F::kBits, kQuads = kElements / 4;
  Floats quads[kQuads];

  template <class Packed>
  static Fragment of(Packed packed) {
    auto bits = gpurt_cpu::same_bits<unsigned long long>(packed);
    Fragment fragment;
    for (int e = 0; e < kElements; ++e, bits >>= F::kBits) {
      fragment.quads[e / 4][e % 4] = F::decode(bits % (1u << F::kBits));
    }
    return fragment;
  }
};

template <class A, class B, class Packed>
__attribute__((noinline)) Floats mfma(Packed a, Packed b, Floats sums, int modifiers) {
  struct Operands {
    Fragment<A> a;
    Fragment<B> b;
  };
  if (modifiers) gpurt_cpu::fail("MFMA's broadcast modifiers are not emulated");
  Operands mine = {Fragment<A>::of(a), Fragment<B>::of(b)};
  if (gpurt_cpu::exchange(kWholeWave, mine) != kWholeWave) gpurt_cpu::fail("an MFMA needs all 64 lanes");

  int lane = gpurt_cpu::lane();
  gpurt_cpu::Fiber* wave = gpurt_cpu::current - lane;
  auto from = [&](int other) -> auto& { return reinterpret_cast<const Operands&>(wave[other].published); };
  for (int r = 0; r < 4; ++r) {
    int row = lane / 16 * 4 + r, column = lane % 16;
    Floats products = {};
#pragma GCC unroll 4
    for (int group = 0; group < 64; group += 16) {
      for (int q = 0; q < Fragment<A>::kQuads; ++q) {
        products += from(group + row).a.quads[q] * from(group + column).b.quads[q];
      }
    }
    sums[r] += (products[0] + products[1]) + (products[2] + products[3]);
  }
  return sums;
}

}  // namespace stand_in

#define STAND_IN_MFMA(name, Packed, A, B)                                                             \
  inline stand_in::Floats __builtin_amdgcn_mfma_f32_##name(Packed a, Packed b, stand_in::Floats sums, \
                                                           int cbsz, int abid, int blgp) {            \
    return stand_in::mfma<stand_in::A, stand_in::B>(a, b, sums, cbsz | abid | blgp);                  \
  }

STAND_IN_MFMA(16x16x16bf16_1k, stand_in::Shorts, Bf16, Bf16)
STAND_IN_MFMA(16x16x16f16, stand_in::Halves, F16, F16)
#if defined(__gfx942__) || defined(__gfx950__)
STAND_IN_MFMA(16x16x32_fp8_fp8, long, Fp8, Fp8)
STAND_IN_MFMA(16x16x32_fp8_bf8, long, Fp8, Bf8)
STAND_IN_MFMA(16x16x32_bf8_fp8, long, Bf8, Fp8)
STAND_IN_MFMA(16x16x32_bf8_bf8, long, Bf8, Bf8)
#endif
