// The arithmetic, in double. It is the only part that is built with optimisation.

#include "product.h"

#include <cstring>
#include <vector>

#include "numbers.h"

namespace {

Scalar operator+(Scalar x, Scalar y) { return {x.real + y.real, x.imaginary + y.imaginary}; }
Scalar operator*(Scalar x, Scalar y) {
  return {x.real * y.real - x.imaginary * y.imaginary, x.real * y.imaginary + x.imaginary * y.real};
}

int64_t index_of(const Matrix& matrix, int item, int64_t row, int64_t column) {
  return item * matrix.stride + (matrix.op == Op::none ? row + column * matrix.leading : column + row * matrix.leading);
}

void read(const Matrix& matrix, int64_t index, double& out) { out = load(matrix.start, matrix.type, index); }
void read(const Matrix& matrix, int64_t index, Scalar& out) {
  out = {load(matrix.start, matrix.type, 2 * index), load(matrix.start, matrix.type, 2 * index + 1)};
  if (matrix.op == Op::conjugate_transpose) out.imaginary = -out.imaginary;
}

double scale_of(const Matrix& matrix) { return matrix.scale ? *matrix.scale : 1; }

double activate(const Product& product, double x) {
  if (product.has(Epilogue::relu)) return x < 0 ? 0 : x;  // keeps the NaN that unwritten memory holds
  if (product.has(Epilogue::gelu)) return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
  return x;
}

// C is not read if beta is zero.
void finish(const Product& product, int item, int64_t row, int64_t column, double sum) {
  const Matrix &c = product.c, &d = product.d;
  double value = product.alpha.real * scale_of(product.a) * scale_of(product.b) * sum;
  if (product.beta) value += product.beta.real * scale_of(c) * load(c.start, c.type, index_of(c, item, row, column));
  if (product.has(Epilogue::bias)) value += load(product.bias, product.bias_type, row);
  store(d.start, d.type, index_of(d, item, row, column), scale_of(d) * activate(product, value));
}

void finish(const Product& product, int item, int64_t row, int64_t column, Scalar sum) {
  Scalar addend;
  if (product.beta) read(product.c, index_of(product.c, item, row, column), addend);
  Scalar value = product.alpha * sum + product.beta * addend;
  int64_t index = 2 * index_of(product.d, item, row, column);
  store(product.d.start, product.d.type, index, value.real);
  store(product.d.start, product.d.type, index + 1, value.imaginary);
}

// Stricter: B is read as D is written, and A again for each item, so a D that overlaps them comes out wrong.
template <class Number>
void multiply(const Product& product, int item) {
  const Matrix &a = product.a, &b = product.b;
  int64_t m = product.d.rows, n = product.d.columns, k = product.alpha ? a.width() : 0;
  std::vector<Number> packed(m * k), sums;
  for (int64_t step = 0; step < k; ++step) {
    for (int64_t row = 0; row < m; ++row) read(a, index_of(a, item, row, step), packed[step * m + row]);
  }
  for (int64_t column = 0; column < n; ++column) {
    sums.assign(m, Number());
    for (int64_t step = 0; step < k; ++step) {
      Number factor;
      read(b, index_of(b, item, step, column), factor);
      for (int64_t row = 0; row < m; ++row) sums[row] = sums[row] + packed[step * m + row] * factor;
    }
    for (int64_t row = 0; row < m; ++row) finish(product, item, row, column, sums[row]);
  }
}

// Before and after, so that whatever shares the workspace is spoilt, be it read or written.
void scribble(const Product& product) {
  if (product.used_workspace_bytes) memset(product.workspace, 0xfe, product.used_workspace_bytes);
}

}  // namespace

void compute(const Product& product) {
  scribble(product);
  for (int item = 0; item < product.d.batch; ++item) {
    is_complex(product.d.type) ? multiply<Scalar>(product, item) : multiply<double>(product, item);
  }
  scribble(product);
}
