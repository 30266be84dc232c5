// Checks a product's shapes, and hands it to the runtime.
#pragma once

#include "calls.h"
#include "numbers.h"
#include "product.h"

inline void check_op(Op op) {
  require(op == Op::none || op == Op::transpose || op == Op::conjugate_transpose, Result::invalid_enum,
          "not a hipblasOperation_t");
}

// Stricter: hipBLASLt checks neither the leading dimensions nor that the shapes agree.
inline void check_shapes(const Product& product) {
  const Matrix &a = product.a, &b = product.b, &c = product.c, &d = product.d;
  for (const Matrix& each : {a, b, c, d}) {
    require(each.rows >= 0 && each.columns >= 0 && each.batch >= 0 && each.stride >= 0, Result::invalid_value,
            "a size or a stride is negative");
    require(each.leading >= each.rows, Result::invalid_value, "a leading dimension is too small");
    require(each.batch == d.batch, Result::invalid_value, "the batch counts differ");
  }
  bool agree = a.height() == d.rows && a.width() == b.height() && b.width() == d.columns;
  require(agree && c.rows == d.rows && c.columns == d.columns, Result::invalid_value, "the shapes do not agree");
}

inline Extent extent_of(const void* start, Type type, size_t elements) {
  size_t size = size_of(type), alignment = is_complex(type) ? size / 2 : size;
  require(start || !elements, Result::invalid_value, "an operand is null");
  require(Handle(start) % alignment == 0, Result::invalid_value, "an operand is not aligned to its type");  // stricter
  return {start, elements * size};
}

inline Extent extent_of(const Matrix& matrix) {
  int64_t last_column = (matrix.batch - 1) * matrix.stride + (matrix.columns - 1) * matrix.leading;
  return extent_of(matrix.start, matrix.type, matrix.rows && matrix.columns ? last_column + matrix.rows : 0);
}

inline std::vector<Extent> extents_of(const Product& product) {
  std::vector<Extent> extents = {extent_of(product.d), {product.workspace, product.workspace_bytes}};
  if (product.alpha) extents.insert(extents.end(), {extent_of(product.a), extent_of(product.b)});
  if (product.beta) extents.push_back(extent_of(product.c));
  if (product.has(Epilogue::bias)) extents.push_back(extent_of(product.bias, product.bias_type, product.d.rows));
  for (const Matrix& each : {product.a, product.b, product.c, product.d}) {
    if (each.scale) extents.push_back(extent_of(each.scale, Type::f32, 1));
  }
  return extents;
}

inline void submit(Handle owner, Handle stream, const Product& product) {
  const Matrix& d = product.d;
  if (!d.rows || !d.columns || !d.batch) return;
  require(d.batch == 1 || d.stride, Result::invalid_value, "every product would write the same matrix");  // stricter
  Status status = standInSubmit({owner, stream, extents_of(product), [product] { compute(product); }});
  if (!status) return;
  hipGetLastError();
  // Stricter: a handle owns device memory, through which two kernels at once can deadlock or spoil each other.
  require(status != illegal_state, Result::execution_failed, "the handle is still in use on another stream");
  throw Refusal{status == illegal_address ? Result::invalid_value : Result::internal_error, hipGetErrorString(status)};
}

inline void allocate_for_handle(bool cleared) {
  if (!standInAllocate(cleared)) return;
  hipGetLastError();
  throw Refusal{Result::internal_error, "making a handle has invalidated a capture"};
}
