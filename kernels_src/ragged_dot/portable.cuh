// What the portable ragged dots have in common. gpurt/ops/ragged_dot/portable.py sets the GPURT_ macros.
// A persistent grid strides over the tiles, and every warp of a block both loads and multiplies.
#pragma once

#include "gpurt/tile/main_loop.cuh"

using namespace gpurt;

using Lhs = GPURT_LHS;
using Rhs = GPURT_RHS;
using Out = GPURT_OUT;
using Shape = Tiling<GPURT_TILING>;
using Product =
    BlockProduct<GPURT_IN, Out, Shape, Major::GPURT_LHS_MAJOR, Major::GPURT_RHS_MAJOR, GPURT_TF32, GPURT_SCALED>;
using LhsLoader = MatrixLoader<Product::TileA, Shape::kThreads, true, Lhs>;
template <class Codes>
using RhsLoader = MatrixLoader<Product::TileB, Shape::kThreads, GPURT_RHS_CHUNKED, Codes>;
static_assert(sizeof(Product::Shared) == GPURT_SHARED_BYTES);

constexpr int kBand = 16;
