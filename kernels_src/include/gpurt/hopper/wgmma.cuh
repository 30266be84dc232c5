// wgmma is a warpgroup's asynchronous matrix product. It adds 64 rows by N columns, 32 bytes of k deep, to registers.
#pragma once

#include "gpurt/hopper/tma.cuh"

namespace gpurt::hopper {

constexpr int kWgmmaM = 64;
constexpr int kSlices = 4;  // the number of wgmmas that cover one box's k
constexpr int kWidthStep = 16, kMaxWidth = 256;  // the values of N that are spelt out below

// One thread's fragment of a 64 x N accumulator. Values past N / 2 are never touched, and use no registers.
struct Accumulator {
  float values[kMaxWidth / 2];

  static GPURT_INLINE int m(int i) { return warp_in_warpgroup() * 16 + lane_index() / 4 + i / 2 % 2 * 8; }
  static GPURT_INLINE int n(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }
};

// wgmma's shared-memory descriptor of an operand in a Box. An mn-major operand is a row of boxes, each of 64 x 64
// 16-bit elements.
template <Major kMajor>
struct Descriptor {
  u32 low;  // the address, in chunks; the high word never changes

  GPURT_INLINE explicit Descriptor(const void* box) : low(shared_address(box) % (1 << 18) / kChunkBytes) {}

  GPURT_INLINE Descriptor after(int bytes) const {
    Descriptor moved = *this;
    moved.low += bytes / kChunkBytes;
    return moved;
  }

  GPURT_INLINE u64 at(int slice) const {
    constexpr u32 kSliceBytes = (kMajor == Major::k ? kSwizzleBytes : sizeof(Box<64>)) / kSlices;
    constexpr u32 kNextBox = kMajor == Major::k ? 0 : sizeof(Box<64>) / kChunkBytes;
    constexpr u64 kEightRows = 8 * kSwizzleBytes / kChunkBytes, kSwizzle128 = 1;
    return kSwizzle128 << 62 | kEightRows << 32 | (low + (kNextBox << 16) + slice * kSliceBytes / kChunkBytes);
  }
};

// A descriptor of an operand whose rows are kRowBytes wide, with the swizzle of that width. The swizzle is a function
// of the address, so the operand may start at any row, and its groups of eight rows may lie any number of rows apart.
template <Major kMajor, int kRowBytes, int kGroupBytes = 8 * kRowBytes>
struct OperandView {
  u32 low;

  // `next` is the descriptor's leading byte offset. If rows are one chunk wide, it is the distance from a slice's first
  // chunk of k to its second. If the operand is mn-major, it is the distance to its next kRowBytes of m or n.
  static GPURT_INLINE OperandView at_address(u32 address, u32 next = 0) {
    return {address % (1 << 18) / kChunkBytes + (next / kChunkBytes << 16)};
  }

  GPURT_INLINE OperandView moved(int bytes) const { return {low + bytes / kChunkBytes}; }

  GPURT_INLINE OperandView slice(int index) const {
    return moved(index * 2 * (kMajor == Major::k ? kChunkBytes : kGroupBytes));
  }

  GPURT_INLINE u64 descriptor() const {
    constexpr u64 kSwizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : kRowBytes == 32 ? 3 : 0;
    return kSwizzle << 62 | u64(kGroupBytes / kChunkBytes) << 32 | low;
  }
};

GPURT_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GPURT_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kStillPending>
GPURT_INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(kStillPending) : "memory"); }

// An operand fence. It keeps the compiler from moving reads of the accumulator above the preceding wgmma_wait.
template <int kCount>
GPURT_INLINE void fence_operands(float* acc) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(acc[i]) :: "memory");
}

template <class AnyAccumulator>
GPURT_INLINE void fence_operands(AnyAccumulator& acc) {
  fence_operands<sizeof(acc.values) / sizeof(float)>(acc.values);
}

template <class T>
constexpr char kTypeName[] = "bf16";
template <>
constexpr char kTypeName<f16>[] = "f16";
template <>
constexpr char kTypeName<float>[] = "tf32";
template <>
constexpr char kTypeName<e4m3fn>[] = "e4m3";
template <>
constexpr char kTypeName<e5m2>[] = "e5m2";

// Only 16-bit operands may be mn-major, and only their instructions take the transpose flags.
template <int kBytes, Major kA, Major kB>
constexpr char kTransposes[] = {',', '0' + int(kA), ',', '0' + int(kB), '\0'};
template <>
constexpr char kTransposes<1, Major::k, Major::k>[] = " ";
template <>
constexpr char kTransposes<4, Major::k, Major::k>[] = " ";

// PTX needs every register listed. GPURT_ACCS_n(f) applies f to the index of each but the first, for N = n.
#define GPURT_ACCS_8(f) f(1) f(2) f(3)
#define GPURT_ACCS_16(f) GPURT_ACCS_8(f) f(4) f(5) f(6) f(7)
#define GPURT_ACCS_24(f) GPURT_ACCS_16(f) f(8) f(9) f(10) f(11)
#define GPURT_ACCS_32(f) GPURT_ACCS_16(f) f(8) f(9) f(10) f(11) f(12) f(13) f(14) f(15)
#define GPURT_ACCS_48(f) GPURT_ACCS_32(f) f(16) f(17) f(18) f(19) f(20) f(21) f(22) f(23)
#define GPURT_ACCS_64(f) GPURT_ACCS_48(f) f(24) f(25) f(26) f(27) f(28) f(29) f(30) f(31)
#define GPURT_ACCS_80(f) GPURT_ACCS_64(f) f(32) f(33) f(34) f(35) f(36) f(37) f(38) f(39)
#define GPURT_ACCS_96(f) GPURT_ACCS_80(f) f(40) f(41) f(42) f(43) f(44) f(45) f(46) f(47)
#define GPURT_ACCS_112(f) GPURT_ACCS_96(f) f(48) f(49) f(50) f(51) f(52) f(53) f(54) f(55)
#define GPURT_ACCS_128(f) GPURT_ACCS_112(f) f(56) f(57) f(58) f(59) f(60) f(61) f(62) f(63)
#define GPURT_ACCS_144(f) GPURT_ACCS_128(f) f(64) f(65) f(66) f(67) f(68) f(69) f(70) f(71)
#define GPURT_ACCS_160(f) GPURT_ACCS_144(f) f(72) f(73) f(74) f(75) f(76) f(77) f(78) f(79)
#define GPURT_ACCS_176(f) GPURT_ACCS_160(f) f(80) f(81) f(82) f(83) f(84) f(85) f(86) f(87)
#define GPURT_ACCS_192(f) GPURT_ACCS_176(f) f(88) f(89) f(90) f(91) f(92) f(93) f(94) f(95)
#define GPURT_ACCS_208(f) GPURT_ACCS_192(f) f(96) f(97) f(98) f(99) f(100) f(101) f(102) f(103)
#define GPURT_ACCS_224(f) GPURT_ACCS_208(f) f(104) f(105) f(106) f(107) f(108) f(109) f(110) f(111)
#define GPURT_ACCS_240(f) GPURT_ACCS_224(f) f(112) f(113) f(114) f(115) f(116) f(117) f(118) f(119)
#define GPURT_ACCS_256(f) GPURT_ACCS_240(f) f(120) f(121) f(122) f(123) f(124) f(125) f(126) f(127)
#define GPURT_NAME(i) ", %" #i
#define GPURT_BIND(i) , "+f"(d[i])
#define GPURT_NAME_ACCS(n) "{%0" GPURT_ACCS_##n(GPURT_NAME) "}"
#define GPURT_BIND_ACCS(n) "+f"(d[0]) GPURT_ACCS_##n(GPURT_BIND)

// Each bound register costs compile time, so only those in use are bound. The other operands' numbers then depend on N.
#define GPURT_WGMMA(n, a_at, b_at, add_at, k_at, type_a_at, type_b_at, transposes_at)                        \
  if constexpr (kWidth == n)                                                                                 \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #add_at ", 0;\n"                                     \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k%" #k_at ".f32.%" #type_a_at ".%" #type_b_at       \
                 " " GPURT_NAME_ACCS(n) ", %" #a_at ", %" #b_at ", add, 1, 1 %" #transposes_at "; }"         \
                 : GPURT_BIND_ACCS(n)                                                                        \
                 : "l"(a), "l"(b), "r"(int(add)), "n"(32 / sizeof(A)), "C"(kTypeName<A>), "C"(kTypeName<B>), \
                   "C"(kTransposes<sizeof(A), kMajorA, kMajorB>));

template <class A, class B, int kWidth, Major kMajorA, Major kMajorB>
GPURT_INLINE void issue_wgmma(float* d, u64 a, u64 b, bool add) {
  static_assert((kWidth % kWidthStep == 0 || kWidth == 8 || kWidth == 24) && kWidth <= kMaxWidth);
  GPURT_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
  GPURT_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
  GPURT_WGMMA(24, 12, 13, 14, 15, 16, 17, 18)
  GPURT_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
  GPURT_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
  GPURT_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
  GPURT_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
  GPURT_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
  GPURT_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
  GPURT_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
  GPURT_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
  GPURT_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
  GPURT_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
  GPURT_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
  GPURT_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
  GPURT_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
  GPURT_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
  GPURT_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
}

// acc = a * b, or with `add`, acc += a * b.
template <class A, class B, int kWidth, Major kMajorA, Major kMajorB>
GPURT_INLINE void wgmma(Accumulator& acc, Descriptor<kMajorA> a, Descriptor<kMajorB> b, int slice, bool add) {
  issue_wgmma<A, B, kWidth, kMajorA, kMajorB>(acc.values, a.at(slice), b.at(slice), add);
}

// Adds a * b to the kWidth / 2 registers that start at `acc`.
template <class T, int kWidth, Major kMajorA, Major kMajorB, int... kLayoutA, int... kLayoutB>
GPURT_INLINE void wgmma(float* acc, OperandView<kMajorA, kLayoutA...> a, OperandView<kMajorB, kLayoutB...> b) {
  issue_wgmma<T, T, kWidth, kMajorA, kMajorB>(acc, a.descriptor(), b.descriptor(), true);
}

#define GPURT_WGMMA_FROM_REGISTERS(n, a0, a1, a2, a3, b_at, add_at, type_at, transpose_at)                       \
  if constexpr (kWidth == n)                                                                                     \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #add_at ", 0;\n"                                         \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.%" #type_at ".%" #type_at " " GPURT_NAME_ACCS(n) \
                 ", {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_at ", add, 1, 1, %" #transpose_at "; }"      \
                 : GPURT_BIND_ACCS(n)                                                                            \
                 : "r"(a.items[0]), "r"(a.items[1]), "r"(a.items[2]), "r"(a.items[3]), "l"(b), "r"(int(add)),    \
                   "C"(kTypeName<T>), "n"(int(kMajorB)));

// A wgmma whose A is in registers, as pairs that are laid out like an Accumulator of width 16.
template <class T, int kWidth, Major kMajorB>
GPURT_INLINE void issue_wgmma(float* d, Chunk<u32> a, u64 b, bool add) {
  static_assert(sizeof(T) == 2 && kWidth % kWidthStep == 0 && kWidth <= kMaxWidth);
  GPURT_WGMMA_FROM_REGISTERS(16, 8, 9, 10, 11, 12, 13, 14, 15)
  GPURT_WGMMA_FROM_REGISTERS(32, 16, 17, 18, 19, 20, 21, 22, 23)
  GPURT_WGMMA_FROM_REGISTERS(48, 24, 25, 26, 27, 28, 29, 30, 31)
  GPURT_WGMMA_FROM_REGISTERS(64, 32, 33, 34, 35, 36, 37, 38, 39)
  GPURT_WGMMA_FROM_REGISTERS(80, 40, 41, 42, 43, 44, 45, 46, 47)
  GPURT_WGMMA_FROM_REGISTERS(96, 48, 49, 50, 51, 52, 53, 54, 55)
  GPURT_WGMMA_FROM_REGISTERS(112, 56, 57, 58, 59, 60, 61, 62, 63)
  GPURT_WGMMA_FROM_REGISTERS(128, 64, 65, 66, 67, 68, 69, 70, 71)
  GPURT_WGMMA_FROM_REGISTERS(144, 72, 73, 74, 75, 76, 77, 78, 79)
  GPURT_WGMMA_FROM_REGISTERS(160, 80, 81, 82, 83, 84, 85, 86, 87)
  GPURT_WGMMA_FROM_REGISTERS(176, 88, 89, 90, 91, 92, 93, 94, 95)
  GPURT_WGMMA_FROM_REGISTERS(192, 96, 97, 98, 99, 100, 101, 102, 103)
  GPURT_WGMMA_FROM_REGISTERS(208, 104, 105, 106, 107, 108, 109, 110, 111)
  GPURT_WGMMA_FROM_REGISTERS(224, 112, 113, 114, 115, 116, 117, 118, 119)
  GPURT_WGMMA_FROM_REGISTERS(240, 120, 121, 122, 123, 124, 125, 126, 127)
  GPURT_WGMMA_FROM_REGISTERS(256, 128, 129, 130, 131, 132, 133, 134, 135)
}

template <class T, int kWidth>
GPURT_INLINE void wgmma(Accumulator& acc, Chunk<u32> a, Descriptor<Major::k> b, int slice, bool add) {
  issue_wgmma<T, kWidth, Major::k>(acc.values, a, b.at(slice), add);
}

// A warp's share of such a wgmma of width 8, with B in registers too. It adds to four sums, and is not asynchronous.
template <class T>
GPURT_INLINE void mma(float* sums, Chunk<u32> a, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.%10.%10.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.items[0]), "r"(a.items[1]), "r"(a.items[2]), "r"(a.items[3]), "r"(b[0]), "r"(b[1]), "C"(kTypeName<T>));
}

// Multiplies a pair of 16-bit floats by one half of `factors`, subnormals included.
template <class T>
GPURT_INLINE u32 multiply_pair(u32 pair, u32 factors, int half = 0) {
  asm("{ .reg .b32 twice; mov.b32 twice, {%1, %1}; mul.rn.%2x2 %0, %0, twice; }"
      : "+r"(pair) : "h"(bit_cast<Vector<u16, 2>>(factors).items[half]), "C"(kTypeName<T>));
  return pair;
}

template <int kValue_>
struct Width {
  static constexpr int kValue = kValue_;
};

// Calls use(Width<N>()) for the least multiple N of kStep that covers `width`, found by bisection.
template <int kHigh, int kStep = kWidthStep, int kLow = kStep, class Use>
GPURT_INLINE void dispatch_width(int width, Use use) {
  constexpr int kMiddle = (kLow + kHigh) / 2 / kStep * kStep;
  if constexpr (kLow == kHigh) {
    use(Width<kLow>());
  } else if (width <= kMiddle) {
    dispatch_width<kMiddle, kStep, kLow>(width, use);
  } else {
    dispatch_width<kHigh, kStep, kMiddle + kStep>(width, use);
  }
}

}  // namespace gpurt::hopper
