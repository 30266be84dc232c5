// Reading and writing each type. It shares no code with gpurt's kernels, so that it can contradict them.
#pragma once

#include <cmath>

#include "abi.h"

inline bool is_fnuz(Type type) { return type == Type::e4m3fnuz || type == Type::e5m2fnuz; }
inline bool is_ocp(Type type) { return type == Type::e4m3 || type == Type::e5m2; }
inline bool is_fp8(Type type) { return is_fnuz(type) || is_ocp(type); }
inline bool is_e5m2(Type type) { return type == Type::e5m2 || type == Type::e5m2fnuz; }
inline bool is_complex(Type type) { return type == Type::c64 || type == Type::c128; }

// Zero for a type that the stand-in does not know.
inline size_t size_of(Type type) {
  switch (type) {
    case Type::f16: case Type::bf16: return 2;
    case Type::f32: return 4;
    case Type::f64: case Type::c64: return 8;
    case Type::c128: return 16;
    default: return is_fp8(type);
  }
}

// A type narrower than float32. Apart from `nan`, the codes are those of magnitudes.
struct Narrow {
  unsigned sign;
  int mantissa_bits, bias;
  unsigned largest, infinity, nan;  // infinity is zero if there is none

  double decode(unsigned code) const {
    unsigned magnitude = code & ~sign, one = 1u << mantissa_bits;
    int exponent = magnitude >> mantissa_bits;
    if (code == nan || (magnitude > largest && magnitude != infinity)) return NAN;
    unsigned digits = exponent ? one + magnitude % one : 2 * magnitude;
    double value = magnitude > largest ? INFINITY : std::ldexp(digits, exponent - bias - mantissa_bits);
    return code & sign ? -value : value;
  }

  // Rounds to even. fp8 saturates, as in AMD's kernels.
  unsigned encode(double value) const {
    if (std::isnan(value)) return nan;
    double size = std::fmin(std::fabs(value), 1e300);
    int exponent = size < std::ldexp(1, 1 - bias) ? 1 - bias : std::ilogb(size);
    unsigned digits = std::nearbyint(std::ldexp(size, mantissa_bits - exponent));
    unsigned magnitude = ((exponent + bias - 1) << mantissa_bits) + digits;
    if (magnitude > largest) magnitude = sign == 0x80 ? largest : infinity;
    bool has_sign = std::signbit(value) && (magnitude | sign) != nan;  // fnuz has no negative zero
    return has_sign ? magnitude | sign : magnitude;
  }
};

inline Narrow narrow(Type type) {
  switch (type) {
    case Type::f16: return {0x8000, 10, 15, 0x7bff, 0x7c00, 0x7e00};
    case Type::bf16: return {0x8000, 7, 127, 0x7f7f, 0x7f80, 0x7fc0};
    case Type::e4m3: return {0x80, 3, 7, 0x7e, 0, 0x7f};
    case Type::e5m2: return {0x80, 2, 15, 0x7b, 0x7c, 0x7e};
    case Type::e4m3fnuz: return {0x80, 3, 8, 0x7f, 0, 0x80};
    default: return {0x80, 2, 16, 0x7f, 0, 0x80};
  }
}

// These count in real numbers, of which a complex element has two.
inline double load(const void* start, Type type, int64_t index) {
  if (type == Type::f32 || type == Type::c64) return static_cast<const float*>(start)[index];
  if (type == Type::f64 || type == Type::c128) return static_cast<const double*>(start)[index];
  if (is_fp8(type)) return narrow(type).decode(static_cast<const uint8_t*>(start)[index]);
  return narrow(type).decode(static_cast<const uint16_t*>(start)[index]);
}

inline void store(void* start, Type type, int64_t index, double value) {
  if (type == Type::f32 || type == Type::c64) {
    static_cast<float*>(start)[index] = value;
  } else if (type == Type::f64 || type == Type::c128) {
    static_cast<double*>(start)[index] = value;
  } else if (is_fp8(type)) {
    static_cast<uint8_t*>(start)[index] = narrow(type).encode(value);
  } else {
    static_cast<uint16_t*>(start)[index] = narrow(type).encode(value);
  }
}
