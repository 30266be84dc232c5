// hipBLASLt's descriptors.
//
// Stricter: AMD's take any value, and any size that is large enough.
#pragma once

#include "submit.h"

struct Description {
  Op op_a = Op::none, op_b = Op::none;
  Epilogue epilogue = Epilogue::none;
  const void* bias = nullptr;
  Type bias_type = Type::unset;
  const float *a_scale = nullptr, *b_scale = nullptr, *c_scale = nullptr, *d_scale = nullptr;
};

struct Preference {
  uint64_t max_workspace_bytes = 0;
};

inline Handles<Description> descriptions;
inline Handles<Matrix> layouts;
inline Handles<Preference> preferences;

template <class T>
void assign(T& field, const void* value, size_t size) {
  require(value && size == sizeof field, Result::invalid_value, "an attribute's value has the wrong size");
  memcpy(&field, value, size);
}

inline void check_values(const Description& description) {
  for (Op op : {description.op_a, description.op_b}) {
    require(op == Op::none || op == Op::transpose, Result::invalid_value, "not HIPBLAS_OP_N or HIPBLAS_OP_T");
  }
  bool is_known = false;
  for (auto each : {Epilogue::none, Epilogue::relu, Epilogue::bias, Epilogue::relu_bias, Epilogue::gelu,
                    Epilogue::gelu_bias}) {
    is_known |= description.epilogue == each;
  }
  require(is_known, Result::invalid_value, "the stand-in has no such epilogue");
  Type bias_type = description.bias_type;
  require(bias_type == Type::unset || size_of(bias_type), Result::invalid_value, "the stand-in has no such type");
}

EXPORTED Result hipblasLtMatmulDescCreate(Handle* out, Compute compute, Type scale_type) {
  return call([&] {
    require(compute == Compute::f32 && scale_type == Type::f32, Result::invalid_value, "it computes only in float32");
    descriptions.add(out, {});
  });
}

EXPORTED Result hipblasLtMatmulDescDestroy(Handle handle) {
  return call([&] { descriptions.remove(handle); });
}

EXPORTED Result hipblasLtMatmulDescSetAttribute(Handle handle, DescAttribute attribute, const void* value,
                                                size_t size) {
  return call([&] {
    Description changed = descriptions.get(handle);
    switch (attribute) {
      case DescAttribute::op_a: assign(changed.op_a, value, size); break;
      case DescAttribute::op_b: assign(changed.op_b, value, size); break;
      case DescAttribute::epilogue: assign(changed.epilogue, value, size); break;
      case DescAttribute::bias: assign(changed.bias, value, size); break;
      case DescAttribute::bias_type: assign(changed.bias_type, value, size); break;
      case DescAttribute::a_scale: assign(changed.a_scale, value, size); break;
      case DescAttribute::b_scale: assign(changed.b_scale, value, size); break;
      case DescAttribute::c_scale: assign(changed.c_scale, value, size); break;
      case DescAttribute::d_scale: assign(changed.d_scale, value, size); break;
      default: throw Refusal{Result::invalid_value, "the stand-in has no such attribute"};
    }
    check_values(changed);
    descriptions.get(handle) = changed;
  });
}

EXPORTED Result hipblasLtMatrixLayoutCreate(Handle* out, Type type, uint64_t rows, uint64_t columns, int64_t leading) {
  return call([&] {
    require(size_of(type), Result::invalid_value, "the stand-in has no such type");
    layouts.add(out, {type, int64_t(rows), int64_t(columns), leading});
  });
}

EXPORTED Result hipblasLtMatrixLayoutDestroy(Handle handle) {
  return call([&] { layouts.remove(handle); });
}

EXPORTED Result hipblasLtMatrixLayoutSetAttribute(Handle handle, LayoutAttribute attribute, const void* value,
                                                  size_t size) {
  return call([&] {
    Matrix& layout = layouts.get(handle);
    switch (attribute) {
      case LayoutAttribute::batch_count: return assign(layout.batch, value, size);
      case LayoutAttribute::batch_stride: return assign(layout.stride, value, size);
      default: throw Refusal{Result::invalid_value, "the stand-in has no such attribute"};
    }
  });
}

EXPORTED Result hipblasLtMatmulPreferenceCreate(Handle* out) {
  return call([&] { preferences.add(out, {}); });
}

EXPORTED Result hipblasLtMatmulPreferenceDestroy(Handle handle) {
  return call([&] { preferences.remove(handle); });
}

EXPORTED Result hipblasLtMatmulPreferenceSetAttribute(Handle handle, int attribute, const void* value, size_t size) {
  return call([&] {
    require(attribute == kPreferMaxWorkspace, Result::invalid_value, "the stand-in has no such attribute");
    assign(preferences.get(handle).max_workspace_bytes, value, size);
  });
}
