// Sums each token's rows, times their weights if there are any, in float32 and in the order of its choices.
#include "moe/rows.cuh"

using namespace gpurt;
using T = GPURT_TYPE;
using Result = GPURT_RESULT;

constexpr int kParts = sizeof(Result) / sizeof(T), kPart = kPerChunk<Result>;  // Result chunks per chunk of the output
constexpr int kAtOnce = 4 / kParts;                                            // rows in flight

// `results` has chunked rows, padded to whole chunks.
GPURT_ROW_KERNEL combine(Matrix<T> out, Matrix<const Result> results, Matrix<const GPURT_WEIGHT> weights,
                         const int* slots, int tokens, int choices, int columns) {
  for_each_chunk<T>(tokens, columns, [&](int token, int column) {
    float acc[kPerChunk<T>] = {};
    for (int first = 0; first < choices; first += kAtOnce) {
      Chunk<u32> rows[kAtOnce][kParts] = {};
      float factors[kAtOnce] = {};
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        if (int slot = first + j < choices ? slots[token * choices + first + j] : -1; slot >= 0) {
          auto* row = reinterpret_cast<const Chunk<u32>*>(results.data + slot * results.row_stride + column);
#pragma unroll
          for (int part = 0; part < kParts; ++part) {
            if (part == 0 || column + part * kPart < columns) rows[j][part] = row[part];
          }
          factors[j] = weights.data ? convert<float>(weights.at(token, first + j)) : 1;
        }
      }
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
#pragma unroll
        for (int i = 0; i < kPerChunk<T>; ++i) {
          acc[i] += factors[j] * convert<float>(bit_cast<Chunk<Result>>(rows[j][i / kPart]).items[i % kPart]);
        }
      }
    }
    store_chunk(out, token, column, make_chunk<T>([&](int i) { return acc[i]; }), columns - column);
  });
}
