// Floats of 4, 8 and 16 bits, and conversions that agree bit for bit with NumPy and ml_dtypes.
#pragma once

#include "gpurt/basics.cuh"

namespace gpurt {

enum class Specials {
  ieee,  // the top exponent holds infinity and the NaNs
  fn,    // no infinity; only the top code is NaN
  fnuz,  // no infinity; the code of -0 is the only NaN
  none,  // neither infinity nor NaN
};

template <class Bits, int kExponent, int kMantissa, Specials kSpecials>
struct SmallFloat {
  Bits bits;

  static constexpr int kBias = (1 << (kExponent - 1)) - (kSpecials == Specials::fnuz ? 0 : 1);
  static constexpr int kDropped = 23 - kMantissa;  // float32 mantissa bits that do not fit
  static constexpr u32 kSign = 1u << (kExponent + kMantissa);
  static constexpr u32 kInfinity = kSign - (1u << kMantissa);
  static constexpr u32 kLargest = kSpecials == Specials::ieee ? kInfinity - 1
                                  : kSpecials == Specials::fn ? kSign - 2
                                                              : kSign - 1;
  static constexpr u32 kNan = kSpecials == Specials::ieee ? kInfinity | 1u << (kMantissa - 1)
                              : kSpecials == Specials::fn ? kSign - 1
                              : kSpecials == Specials::fnuz ? kSign
                                                            : ~0u;

  GPURT_INLINE float widen() const {
    if (kBias == 127) return bit_cast<float>(u32(bits) << 16);
    u32 sign = bits & kSign ? 0x80000000u : 0, code = bits & (kSign - 1);
    if (kSpecials == Specials::ieee && code == kInfinity) return bit_cast<float>(sign | 0x7f800000u);
    if (code > kLargest || bits == kNan) return bit_cast<float>(sign | 0x7fc00000u);
    // One multiplication moves the exponent's bias, and normalises subnormals with it.
    return bit_cast<float>(sign | code << kDropped) * bit_cast<float>(u32(254 - kBias) << 23);
  }

  // Rounds to nearest, ties to even. Overflow gives infinity, or NaN in a type without one.
  static GPURT_INLINE SmallFloat round(float value) {
    u32 word = bit_cast<u32>(value), magnitude = word & 0x7fffffffu;
    u32 sign = word >> 31 ? kSign : 0, code = round_magnitude(magnitude);
    if (code > kLargest) code = kSpecials == Specials::ieee && magnitude <= 0x7f800000u ? kInfinity : kNan;
    if (kSpecials == Specials::fnuz && code == 0) sign = 0;
    return {Bits(sign | code)};
  }

  // The same, but what is too large, infinity included, becomes the largest finite value.
  static GPURT_INLINE SmallFloat saturate(float value) {
    float limit = SmallFloat{kLargest}.widen();
    return round(value > limit ? limit : value < -limit ? -limit : value);
  }

  static GPURT_INLINE u32 round_magnitude(u32 magnitude) {
    constexpr u32 smallest_normal = u32(128 - kBias) << 23;
    if (kBias != 127 && magnitude < smallest_normal) {
      // This float's last bit is worth one subnormal step, so adding it does the rounding.
      constexpr u32 anchor = smallest_normal + (kDropped << 23);
      return bit_cast<u32>(bit_cast<float>(magnitude) + bit_cast<float>(anchor)) - anchor;
    }
    u32 half_to_even = (1u << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
    return (magnitude - (u32(127 - kBias) << 23) + half_to_even) >> kDropped;
  }
};

using f16 = SmallFloat<u16, 5, 10, Specials::ieee>;
using bf16 = SmallFloat<u16, 8, 7, Specials::ieee>;
using e4m3fn = SmallFloat<u8, 4, 3, Specials::fn>;
using e5m2 = SmallFloat<u8, 5, 2, Specials::ieee>;
using e4m3fnuz = SmallFloat<u8, 4, 3, Specials::fnuz>;
using e5m2fnuz = SmallFloat<u8, 5, 2, Specials::fnuz>;
using e2m1 = SmallFloat<u8, 2, 1, Specials::none>;

// A byte of MXFP4. The low nibble comes first.
struct e2m1x2 {
  u8 bits;

  GPURT_INLINE float widen(int which) const { return e2m1{u8(bits >> 4 * which & 15)}.widen(); }
};

// A power of two. It has no zero and no sign, and its top code is NaN.
struct e8m0fnu {
  u8 bits;

  GPURT_INLINE float widen() const { return bit_cast<float>(bits << 23 | (bits == 0 || bits == 255) << 22); }

  // Rounds to nearest, ties upwards.
  static GPURT_INLINE e8m0fnu round(float value) {
    u32 word = bit_cast<u32>(value);
    return {u8(word - 1 >= 0x7f800000u ? 255 : word < 0x600000 ? 0 : (word + 0x400000) >> 23)};
  }
};

template <class T>
constexpr bool is_small_float = is_same<T, e8m0fnu>;
template <class Bits, int kExponent, int kMantissa, Specials kSpecials>
constexpr bool is_small_float<SmallFloat<Bits, kExponent, kMantissa, kSpecials>> = true;

template <class T>
struct Complex {
  T real, imag;
};
using c64 = Complex<float>;
using c128 = Complex<double>;

template <class T>
constexpr bool is_complex = is_same<T, c64> || is_same<T, c128>;

// Rounds to odd: an inexact result gets an odd last bit, so that rounding it again equals rounding once.
GPURT_INLINE float round_to_odd(double value) {
  float nearest = float(value);
  if (double(nearest) == value || value != value) return nearest;
  bool rounded_away = value > 0 ? nearest > value : nearest < value;
  return bit_cast<float>((bit_cast<u32>(nearest) - rounded_away) | 1);
}

// Converts an integer to a double, also rounding to odd.
template <class Integer>
GPURT_INLINE double to_odd_double(Integer value) {
  constexpr u64 kLowBits = 0x7ff;
  bool fits = sizeof(Integer) < 8 || (double(value) < 0x1p53 && double(value) > -0x1p53);
  return double(fits || !(u64(value) & kLowBits) ? value : Integer((u64(value) & ~kLowBits) | (kLowBits + 1)));
}

template <class To, class From>
GPURT_INLINE To convert(From value) {
  if constexpr (is_same<To, From>) {
    return value;
  } else if constexpr (is_small_float<From> && sizeof(From) == 1 && is_same<To, bf16>) {
    return {u16(bit_cast<u32>(value.widen()) >> 16)};  // exact, so there is nothing to round
  } else if constexpr (is_small_float<From>) {
    return convert<To>(value.widen());
  } else if constexpr (is_complex<To> && is_complex<From>) {
    return {decltype(To::real)(value.real), decltype(To::real)(value.imag)};
  } else if constexpr (is_complex<To>) {
    return {decltype(To::real)(value), 0};
  } else if constexpr (is_small_float<To> && is_same<From, double>) {
    return To::round(round_to_odd(value));
  } else if constexpr (is_small_float<To> && !is_same<From, float> && sizeof(From) >= 4) {
    return convert<To>(to_odd_double(value));
  } else if constexpr (is_small_float<To>) {
    return To::round(float(value));
  } else {
    return To(value);
  }
}

}  // namespace gpurt
