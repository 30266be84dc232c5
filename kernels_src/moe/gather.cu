// Gives each slot a copy of its token's row. `sharing` tokens have one row of x, as with scales.
#include "moe/rows.cuh"

using namespace gpurt;
using T = GPURT_TYPE;

GPURT_ROW_KERNEL gather(Matrix<T> out, Matrix<const T> x, const int* tokens, int slots, int columns, u32 sharing) {
  for_each_chunk<T>(slots, columns, [&](int slot, int column) {
    if (int token = tokens[slot]; token >= 0) {
      store_chunk(out, slot, column, load_chunk(x, token / sharing, column, columns - column), columns - column);
    }
  });
}
