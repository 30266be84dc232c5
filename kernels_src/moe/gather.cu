// Copies each slot's token's row into the slot. `tokens_per_row` tokens may share one row of x, as block scales do.
#include "moe/rows.cuh"

using namespace gpurt;
using T = GPURT_TYPE;

GPURT_ROW_KERNEL gather(Matrix<T> out, Matrix<const T> x, const int* tokens, int slots, int columns,
                        u32 tokens_per_row) {
  for_each_chunk<T>(slots, columns, [&](int slot, int column) {
    if (int token = tokens[slot]; token >= 0) {
      store_chunk(out, slot, column, load_chunk(x, token / tokens_per_row, column, columns - column), columns - column);
    }
  });
}
