// <math.h> and <float.h>. The run-time compilers have the functions built in, but not in std, and lack the constants.
#pragma once

#if defined(__CUDACC_RTC__) || defined(__HIPCC_RTC__)

namespace std {
using ::abs, ::fabs, ::fmax, ::fmin, ::fma, ::fmod, ::fdim, ::remainder, ::copysign, ::nextafter;
using ::floor, ::ceil, ::trunc, ::round, ::rint, ::nearbyint, ::lround, ::lrint, ::llround, ::llrint;
using ::sqrt, ::cbrt, ::hypot, ::pow, ::exp, ::exp2, ::expm1, ::log, ::log2, ::log10, ::log1p;
using ::sin, ::cos, ::tan, ::asin, ::acos, ::atan, ::atan2, ::sinh, ::cosh, ::tanh, ::asinh, ::acosh, ::atanh;
using ::erf, ::erfc, ::lgamma, ::tgamma, ::ldexp, ::frexp, ::modf, ::scalbn;
using ::isnan, ::isinf, ::isfinite, ::signbit;
using ::fabsf, ::fmaxf, ::fminf, ::fmaf, ::floorf, ::ceilf, ::sqrtf, ::powf, ::expf, ::logf, ::sinf, ::cosf, ::tanhf;

#ifdef __CUDACC_RTC__  // Its functions lack the overloads that take integers, or mixed types, as doubles.
#define GPURT_PROMOTING(name)                                           \
  template <class gpurt_integer, class = decltype(gpurt_integer() % 1)> \
  __device__ double name(gpurt_integer a) { return ::name(double(a)); }
GPURT_PROMOTING(sqrt)
GPURT_PROMOTING(exp)
GPURT_PROMOTING(exp2)
GPURT_PROMOTING(log)
GPURT_PROMOTING(log2)
GPURT_PROMOTING(log10)
template <class gpurt_base, class gpurt_power>
__device__ double pow(gpurt_base a, gpurt_power b) { return ::pow(double(a), double(b)); }
#endif
}  // namespace std

#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476

#define HUGE_VALF INFINITY
#define HUGE_VAL double(INFINITY)

#define FLT_MIN 0x1p-126f
#define FLT_MAX 0x1.fffffep127f
#define FLT_EPSILON 0x1p-23f
#define DBL_MIN 0x1p-1022
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_EPSILON 0x1p-52

#else

#include <cfloat>
#include <cmath>

#endif
