// hipBLAS 2, which has no hipblasSetWorkspace.
#pragma once

#include "submit.h"

struct BlasHandle {
  int device;
  Handle stream = 0;
};

inline Handles<BlasHandle> blas_handles;

inline bool is_gemm_type(Type a, Type b, Type c, Compute compute) {
  bool is_half = a == Type::f16 || a == Type::bf16, is_double = a == Type::f64 || a == Type::c128;
  bool keeps_type = size_of(a) > 1 && c == a;
  return a == b && (keeps_type || (is_half && c == Type::f32)) && compute == (is_double ? Compute::f64 : Compute::f32);
}

inline Scalar read_scalar(const void* address, Type operands) {
  require(address, Result::invalid_value, "alpha or beta is null");
  Type type = size_of(operands) < 4 ? Type::f32 : operands;
  return {load(address, type, 0), is_complex(type) ? load(address, type, 1) : 0};
}

EXPORTED Result hipblasCreate(Handle* out) {
  return call([&] {
    require(out, Result::handle_is_null, "there is nowhere to put the handle");
    int device = current_device();
    allocate_for_handle(false);
    blas_handles.add(out, {device});
  });
}

EXPORTED Result hipblasDestroy(Handle handle) {
  return call([&] { blas_handles.remove(handle); });
}

EXPORTED Result hipblasSetStream(Handle handle, Handle stream) {
  return call([&] { blas_handles.get(handle).stream = stream; });
}

EXPORTED Result hipblasGetStream(Handle handle, Handle* out) {
  return call([&] {
    require(out, Result::invalid_value, "there is nowhere to put the stream");
    *out = blas_handles.get(handle).stream;
  });
}

EXPORTED Result hipblasSetMathMode(Handle handle, int mode) {
  return call([&] {
    blas_handles.get(handle);
    require(mode == kDefaultMath, Result::not_supported, "the stand-in has only the default math mode");
  });
}

EXPORTED Result hipblasGemmStridedBatchedEx() {
  return call([] { throw Refusal{Result::invalid_enum, "this name takes hipblasDatatype_t; _v2 takes hipDataType"}; });
}

EXPORTED Result hipblasGemmStridedBatchedEx_v2(Handle handle, Op op_a, Op op_b, int m, int n, int k, const void* alpha,
                                               void* a, Type a_type, int a_leading, int64_t a_stride,
                                               void* b, Type b_type, int b_leading, int64_t b_stride, const void* beta,
                                               void* c, Type c_type, int c_leading, int64_t c_stride,
                                               int batch, Compute compute, int algorithm) {
  return call([&] {
    require(is_gemm_type(a_type, b_type, c_type, compute), Result::not_supported, "no such combination of types");
    check_op(op_a);
    check_op(op_b);
    require(algorithm == kGemmDefault, Result::invalid_enum, "not a hipblasGemmAlgo_t");
    BlasHandle& state = blas_handles.get(handle);
    require_current(state.device);

    bool a_is_plain = op_a == Op::none, b_is_plain = op_b == Op::none;
    Product product;
    product.a = {a_type, a_is_plain ? m : k, a_is_plain ? k : m, a_leading, batch, a_stride, op_a, a};
    product.b = {b_type, b_is_plain ? k : n, b_is_plain ? n : k, b_leading, batch, b_stride, op_b, b};
    product.c = product.d = {c_type, m, n, c_leading, batch, c_stride, Op::none, c};
    product.alpha = read_scalar(alpha, a_type);
    product.beta = read_scalar(beta, a_type);
    check_shapes(product);
    submit(handle, state.stream, product);
  });
}
