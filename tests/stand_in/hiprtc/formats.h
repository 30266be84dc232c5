// The number formats of the matrix instructions. They share nothing with gpurt's own.
#pragma once

namespace stand_in {

enum class Specials { ieee, nan_is_all_ones, nan_is_negative_zero };

template <int kExponentBits, int kFractionBits, int kBias, Specials kSpecials>
struct Format {
  static constexpr int kBits = 1 + kExponentBits + kFractionBits;

  static float decode(unsigned bits) {
    constexpr unsigned kSign = 1u << (kBits - 1), kOne = 1u << kFractionBits;
    unsigned magnitude = bits % kSign, exponent = magnitude / kOne, fraction = magnitude % kOne;
    if (kSpecials == Specials::nan_is_negative_zero && bits == kSign) return NAN;
    if (kSpecials == Specials::nan_is_all_ones && magnitude == kSign - 1) return NAN;
    float scale = __uint_as_float(((exponent ? exponent : 1) + 127 - kBias) << 23);
    float value = float(exponent ? kOne + fraction : fraction) / kOne * scale;
    if (kSpecials == Specials::ieee && exponent == (1u << kExponentBits) - 1) value = fraction ? NAN : INFINITY;
    return __uint_as_float(__float_as_uint(value) | bits / kSign << 31);
  }
};

using Bf16 = Format<8, 7, 127, Specials::ieee>;
using F16 = Format<5, 10, 15, Specials::ieee>;
#if defined(__gfx942__)
using Fp8 = Format<4, 3, 8, Specials::nan_is_negative_zero>;
using Bf8 = Format<5, 2, 16, Specials::nan_is_negative_zero>;
#else
using Fp8 = Format<4, 3, 7, Specials::nan_is_all_ones>;
using Bf8 = Format<5, 2, 15, Specials::ieee>;
#endif

}  // namespace stand_in
