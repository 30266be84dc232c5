// D = d_scale * activation(alpha * a_scale * b_scale * op(A) op(B) + beta * c_scale * C + bias), column-major.
#pragma once

#include "abi.h"

struct Matrix {
  Type type;
  int64_t rows, columns, leading;  // as stored, before `op`
  int32_t batch = 1;
  int64_t stride = 0;
  Op op = Op::none;
  void* start = nullptr;
  const float* scale = nullptr;

  int64_t height() const { return op == Op::none ? rows : columns; }
  int64_t width() const { return op == Op::none ? columns : rows; }
};

struct Scalar {
  double real = 0, imaginary = 0;

  explicit operator bool() const { return real || imaginary; }
};

struct Product {
  Matrix a, b, c, d;
  Scalar alpha, beta;
  Epilogue epilogue = Epilogue::none;
  const void* bias = nullptr;  // an element for each row of D
  Type bias_type = Type::unset;
  void* workspace = nullptr;
  size_t workspace_bytes = 0, used_workspace_bytes = 0;

  bool has(Epilogue part) const { return int(epilogue) & int(part); }
};

void compute(const Product& product);
