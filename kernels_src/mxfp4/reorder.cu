// Moves each MXFP4 block's bits from a checkpoint's order to the prepacked one, or back. A thread takes a block.
//
// Prepacked, word t holds the four pairs of codes that lane t of a quad gives to wgmma. Their bits lie so that
// widening.cuh gets a pair with one or two instructions and a mask.
// gpurt/operands/mxfp4.py repeats this.
#include "gpurt/elementwise.cuh"
#include "gpurt/matrix.cuh"

using namespace gpurt;

// Where a block's bit goes when it is prepacked.
GPURT_CONSTEXPR int prepacked_place(int bit) {
  int pair = bit / 32, lane = bit / 8 % 4, half = bit / 4 % 2, part = bit % 4;
  int field = part == 3 ? 15 : 6 + part, left_over = (part + 3) % 5;
  return 32 * lane + (16 * half + (pair == 3 ? left_over : field + 3 * pair)) % 32;
}

// `out` and `codes` give each block's first byte, and the steps lead along it.
GPURT_ELEMENTWISE reorder(Shape shape, Strided<u8> out, Strided<const u8> codes, i64 out_step, i64 codes_step) {
  for_each_run(shape, [&](ThreadRun run) {
#pragma unroll 1
    for (int i = 0; i < kRun && run.has(i); ++i) {
      auto from = bit_cast<Chunk<u32>>(load_chunk<u8>({run.address(codes, i), 0, codes_step}, 0, 0, kChunkBytes));
      Chunk<u32> to = {};
#pragma unroll
      for (int bit = 0; bit < 128; ++bit) {
        int source = GPURT_PREPACKS ? bit : prepacked_place(bit), target = GPURT_PREPACKS ? prepacked_place(bit) : bit;
        to.items[target / 32] |= (from.items[source / 32] >> source % 32 & 1) << target % 32;
      }
      store_chunk<u8>({run.address(out, i), 0, out_step}, 0, 0, bit_cast<Chunk<u8>>(to), kChunkBytes);
    }
  });
}
