// The 16 x 16 x 16 matrix instructions of RDNA 3 and 4, in waves of 32.
//
// Element e of lane l is A[l % 16][operand_k(l, e)] and B[operand_k(l, e)][l % 16].
// Accumulator r of lane l is D[result_row(l, r)][l % 16].
#pragma once

#include "stand_in/formats.h"

// Vectors of 32 bytes are passed differently with AVX, which cannot matter within one library.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace stand_in {

typedef float Floats __attribute__((vector_size(32)));

#if defined(__GFX11__)
constexpr int kLaneElements = 16;
constexpr int operand_k(int, int e, int) { return e; }
constexpr int result_row(int lane, int r) { return 2 * r + lane / 16; }
#else
constexpr int kLaneElements = 8;
constexpr int operand_k(int lane, int e, int bits) {
  return bits == 8 ? lane / 16 * 8 + e : e / 4 * 8 + lane / 16 * 4 + e % 4;
}
constexpr int result_row(int lane, int r) { return lane / 16 * 8 + r; }
#endif

typedef short Shorts __attribute__((vector_size(2 * kLaneElements)));
typedef _Float16 Halves __attribute__((vector_size(2 * kLaneElements)));
typedef int Ints __attribute__((vector_size(kLaneElements)));

template <class Code>
struct Operands {
  Code a[kLaneElements], b[kLaneElements];
};

inline float wave_product[16][16];

// Multiplies the operands that the wave's lanes have just exchanged.
template <class F, class Code>
void multiply_wave() {
  constexpr int kSuppliers = 16 * 16 / kLaneElements;  // Any further lanes must repeat these.
  float a[16][16], b[16][16];
  for (int lane = 0; lane < warpSize; ++lane) {
    auto theirs = gpurt_cpu::offer_of<Operands<Code>>(lane);
    if (lane >= kSuppliers) {
      auto first = gpurt_cpu::offer_of<Operands<Code>>(lane - kSuppliers);
      if (memcmp(&first, &theirs, sizeof first)) gpurt_cpu::fail("a WMMA's operands differ between the half waves");
      continue;
    }
    for (int e = 0; e < kLaneElements; ++e) {
      int k = operand_k(lane, e, F::kBits);
      a[lane % 16][k] = F::decode(theirs.a[e]), b[k][lane % 16] = F::decode(theirs.b[e]);
    }
  }
  for (int row = 0; row < 16; ++row) {
    float sums[16] = {};
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 16; ++column) sums[column] += a[row][k] * b[k][column];
    }
    memcpy(wave_product[row], sums, sizeof sums);
  }
}

template <class F, class Code, class Packed>
__attribute__((noinline)) Floats wmma(Packed a, Packed b, Floats sums) {
  Operands<Code> mine;
  memcpy(mine.a, &a, sizeof a), memcpy(mine.b, &b, sizeof b);
  if (gpurt_cpu::exchange(kWholeWave, mine) != 0xffffffff) gpurt_cpu::fail("a WMMA needs all 32 lanes");

  // Lane 0 resumes first, and the others all resume before any wave completes another exchange.
  static_assert(!gpurt_cpu::kBackwards);
  int lane = gpurt_cpu::lane();
  if (lane == 0) multiply_wave<F, Code>();
  for (int r = 0; r < 8; ++r) sums[r] += wave_product[result_row(lane, r)][lane % 16];
  return sums;
}

}  // namespace stand_in

#define STAND_IN_WMMA(name, Packed, F, Code)                                                                \
  inline stand_in::Floats __builtin_amdgcn_wmma_f32_16x16x16_##name(stand_in::Packed a, stand_in::Packed b, \
                                                                    stand_in::Floats sums) {                \
    return stand_in::wmma<stand_in::F, Code>(a, b, sums);                                                   \
  }

#if defined(__GFX11__)
STAND_IN_WMMA(bf16_w32, Shorts, Bf16, unsigned short)
STAND_IN_WMMA(f16_w32, Halves, F16, unsigned short)
#else
STAND_IN_WMMA(bf16_w32_gfx12, Shorts, Bf16, unsigned short)
STAND_IN_WMMA(f16_w32_gfx12, Halves, F16, unsigned short)
STAND_IN_WMMA(fp8_fp8_w32_gfx12, Ints, Fp8, unsigned char)
STAND_IN_WMMA(bf8_bf8_w32_gfx12, Ints, Bf8, unsigned char)
#endif
