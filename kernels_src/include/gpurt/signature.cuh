// Leaves a table of each kernel's parameters in the binary, for launches to be checked against.
// gpurt/jit/signature.py appends one GPURT_DESCRIBE for each kernel, and reads the tables back.
#pragma once

namespace gpurt_signature {

// The letters of the floats of 8 and 16 bits, which gpurt/dialect/ gives to the types in users' kernels.
enum : unsigned { gpurt_float16 = 'e', gpurt_bfloat16 = 'E' };
enum : unsigned { gpurt_e4m3fn = '1', gpurt_e4m3fnuz, gpurt_e5m2, gpurt_e5m2fnuz, gpurt_e8m0fnu };

// NumPy's letters: b, i, u, f, and V for anything else.
template <class T> constexpr unsigned kind = 'V';
template <class T> constexpr unsigned kind<const T> = kind<T>;
template <> constexpr unsigned kind<bool> = 'b';
template <> constexpr unsigned kind<char> = 'i';
template <> constexpr unsigned kind<signed char> = 'i';
template <> constexpr unsigned kind<short> = 'i';
template <> constexpr unsigned kind<int> = 'i';
template <> constexpr unsigned kind<long> = 'i';
template <> constexpr unsigned kind<long long> = 'i';
template <> constexpr unsigned kind<unsigned char> = 'u';
template <> constexpr unsigned kind<unsigned short> = 'u';
template <> constexpr unsigned kind<unsigned int> = 'u';
template <> constexpr unsigned kind<unsigned long> = 'u';
template <> constexpr unsigned kind<unsigned long long> = 'u';
template <> constexpr unsigned kind<float> = 'f';
template <> constexpr unsigned kind<double> = 'f';

// A pointer's target may be void or incomplete, and then has no size.
template <class T, bool = kind<T> == 'V'> constexpr unsigned target_size = sizeof(T);
template <class T> constexpr unsigned target_size<T, true> = 0;

enum Passing : unsigned { by_value, pointer, const_pointer };

template <class T, bool = __is_enum(T)>
struct Parameter {
  static constexpr unsigned passing = by_value, letter = kind<T>, size = sizeof(T);
};
template <class T>
struct Parameter<T, true> : Parameter<__underlying_type(T)> {};
template <class T>
struct Parameter<T*, false> {
  static constexpr unsigned passing = pointer, letter = kind<T>, size = target_size<T>;
};
template <class T>
struct Parameter<const T*, false> : Parameter<T*> {
  static constexpr unsigned passing = const_pointer;
};

// The last row only keeps the table from being empty, or all zeros and so absent from the file.
template <class Kernel>
struct Table;
template <class... T>
struct Table<void(T...)> {
  unsigned rows[sizeof...(T) + 1][3] = {
      {Parameter<T>::passing, Parameter<T>::letter, Parameter<T>::size}..., {1, 1, 1}};
};
template <class... T>
struct Table<void(T...) noexcept> : Table<void(T...)> {};

// The rest describes the fields of gpurt's own kernels' parameters, for gpurt/jit/arguments.py.

template <class T> struct Plain { using type = T; };
template <class T> struct Plain<T&> : Plain<T> {};

template <int kIndex, class Kernel>
struct Nth;
template <class First, class... Others>
struct Nth<0, void(First, Others...)> : Plain<First> {};
template <int kIndex, class First, class... Others>
struct Nth<kIndex, void(First, Others...)> : Nth<kIndex - 1, void(Others...)> {};

struct Field {
  unsigned passing, letter, size, offset;
};

template <class T>
constexpr Field field(unsigned offset) {
  using Type = Parameter<typename Plain<T>::type>;
  return {Type::passing, Type::letter, Type::size, offset};
}

// It converts only to scalars, so a list of them initialises a nested struct field by field.
template <bool> struct Enable {};
template <> struct Enable<true> { using type = void; };
struct Scalar {
  template <class T, class = typename Enable<!__is_class(T)>::type>
  operator T() const;
};

template <class T, class... Scalars, class = decltype(T{Scalars{}...})>
constexpr bool holds(int, Scalars...) { return true; }
template <class T, class... Scalars>
constexpr bool holds(long, Scalars...) { return false; }

}  // namespace gpurt_signature

#ifdef __CUDACC_RTC__
#define GPURT_OFFSET(Struct, member) __INTADDR__(&((Struct*)0)->member)  // Every NVRTC has this, and no offsetof.
#else
#define GPURT_OFFSET(Struct, member) __builtin_offsetof(Struct, member)
#endif
#define GPURT_FIELD(Struct, member) field<decltype(static_cast<Struct*>(nullptr)->member)>(GPURT_OFFSET(Struct, member))

#ifndef GPURT_ENTRY_POINT
#define GPURT_ENTRY_POINT(symbol, ...)
#endif

#define GPURT_DESCRIBE(symbol, ...)                                                                         \
  extern "C" {                                                                                              \
  __device__ __attribute__((used)) gpurt_signature::Table<decltype(__VA_ARGS__)> gpurt_signature_##symbol;  \
  }                                                                                                         \
  GPURT_ENTRY_POINT(symbol, __VA_ARGS__)
