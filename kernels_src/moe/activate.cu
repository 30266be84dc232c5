// Applies the activation as a separate kernel, for products whose epilogue does not fuse it.
#include "moe/activation.cuh"
#include "moe/rows.cuh"

using namespace gpurt;
using T = GPURT_TYPE;
using Activation = ExpertActivation<Expert::GPURT_ACTIVATION>;

GPURT_ROW_KERNEL activate(Matrix<T> hidden, Matrix<const T> inputs, const int* tokens, int slots, int width) {
  for_each_chunk<T>(slots, width, [&](int slot, int column) {
    if (tokens[slot] < 0) return;
    store_chunk(hidden, slot, column, Activation::Columns<T>(column, width).load(inputs, slot).results(),
                width - column);
  });
}
