// Quantizes to MXFP4 by the OCP MX rule, which gpurt/ops/quantize/reference.py repeats. A thread takes a block.
#include "gpurt/elementwise.cuh"
#include "gpurt/matrix.cuh"

using namespace gpurt;

using Wide = GPURT_WIDE;
constexpr int kBlock = 32, kChunk = kPerChunk<Wide>;

GPURT_INLINE u8 quantize_block(Matrix<u8> out, Matrix<const Wide> x) {
  float values[kBlock];
  u32 amax = 0;
#pragma unroll
  for (int first = 0; first < kBlock; first += kChunk) {
    Chunk<Wide> chunk = load_chunk(x, 0, first, kChunk);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      values[first + i] = convert<float>(chunk.items[i]);
      amax = larger(amax, magnitude_bits(values[first + i]));
    }
  }

  // The scale puts the largest value in e2m1's top binade, which starts at 2^2.
  int exponent = amax >> 23, scale = larger(exponent - 2, 0);
  bool is_finite = exponent < 255;
  float inverse = bit_cast<float>(u32(254 - scale) << 23);
  Chunk<u8> codes = {};
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    if (is_finite) codes.items[i / 2] |= e2m1::saturate(values[i] * inverse).bits << i % 2 * 4;
  }
  store_chunk(out, 0, 0, codes, kChunkBytes);
  return is_finite ? scale : 255;
}

// `out` and `x` give each block's first element, and the steps lead along it.
GPURT_ELEMENTWISE quantize(Shape shape, Strided<u8> scales, Strided<u8> out, Strided<const Wide> x, i64 out_step,
                           i64 x_step) {
  for_each_run(shape, [&](ThreadRun run) {
#pragma unroll 1
    for (int i = 0; i < kRun && run.has(i); ++i) {
      *run.address(scales, i) = quantize_block({run.address(out, i), 0, out_step}, {run.address(x, i), 0, x_step});
    }
  });
}
