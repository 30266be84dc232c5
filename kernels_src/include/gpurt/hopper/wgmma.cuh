// wgmma: a warpgroup's asynchronous product of 64 rows by N columns, 32 bytes of k deep, into registers.
#pragma once

#include "gpurt/hopper/tma.cuh"

namespace gpurt::hopper {

constexpr int kWgmmaM = 64;
constexpr int kSlices = 4;  // the wgmmas that a box's worth of k takes
constexpr int kWidthStep = 16, kMaxWidth = 256;  // the values of N that are spelt out below

// One thread's part of a 64 x N result. Registers past N / 2 are never touched, and cost nothing.
struct Sums {
  float values[kMaxWidth / 2];

  static GPURT_INLINE int m(int i) { return warp_in_warpgroup() * 16 + lane_index() / 4 + i / 2 % 2 * 8; }
  static GPURT_INLINE int n(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }
};

// Tells wgmma where an operand lies in a Box. An mn-major one is a row of boxes, each 64 by 64 elements of 16 bits.
template <Major kMajor>
struct Descriptor {
  u32 low;  // the address, in chunks; the high word never changes

  GPURT_INLINE explicit Descriptor(const void* box) : low(shared_address(box) % (1 << 18) / kChunkBytes) {}

  GPURT_INLINE u64 at(int slice) const {
    constexpr u32 kSliceBytes = (kMajor == Major::k ? kSwizzleBytes : sizeof(Box<64>)) / kSlices;
    constexpr u32 kNextBox = kMajor == Major::k ? 0 : sizeof(Box<64>) / kChunkBytes;
    constexpr u64 kEightRows = 8 * kSwizzleBytes / kChunkBytes, kSwizzle128 = 1;
    return kSwizzle128 << 62 | kEightRows << 32 | (low + (kNextBox << 16) + slice * kSliceBytes / kChunkBytes);
  }
};

// The same for an operand whose rows are kRowBytes wide, with the swizzle of that width. The swizzle goes by the
// address, so the operand may start at any row, and its groups of eight rows may lie any number of rows apart.
template <Major kMajor, int kRowBytes, int kGroupBytes = 8 * kRowBytes>
struct Window {
  u32 low;

  // `next` is the distance from a slice's first chunk of k to its second, if rows are one chunk wide.
  // If the operand is mn-major, it is the distance to its next kRowBytes of m or n.
  static GPURT_INLINE Window at_address(u32 address, u32 next = 0) {
    return {address % (1 << 18) / kChunkBytes + (next / kChunkBytes << 16)};
  }

  GPURT_INLINE Window moved(int bytes) const { return {low + bytes / kChunkBytes}; }

  GPURT_INLINE Window slice(int index) const {
    return moved(index * 2 * (kMajor == Major::k ? kChunkBytes : kGroupBytes));
  }

  GPURT_INLINE u64 descriptor() const {
    constexpr u64 kSwizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : kRowBytes == 32 ? 3 : 0;
    return kSwizzle << 62 | u64(kGroupBytes / kChunkBytes) << 32 | low;
  }
};

GPURT_INLINE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GPURT_INLINE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kStillPending>
GPURT_INLINE void wait_for_wgmmas() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(kStillPending) : "memory"); }

// Keeps the compiler from reading the sums before the wait that precedes this.
template <class AnySums>
GPURT_INLINE void pin(AnySums& sums) {
#pragma unroll
  for (float& value : sums.values) asm volatile("" : "+f"(value) :: "memory");
}

template <class T>
constexpr char kTypeName[] = "bf16";
template <>
constexpr char kTypeName<f16>[] = "f16";
template <>
constexpr char kTypeName<e4m3fn>[] = "e4m3";
template <>
constexpr char kTypeName<e5m2>[] = "e5m2";

// Only 16-bit operands may be mn-major, and only their instruction says whether they are.
template <int kBytes, Major kA, Major kB>
constexpr char kTransposes[] = {',', '0' + int(kA), ',', '0' + int(kB), '\0'};
template <>
constexpr char kTransposes<1, Major::k, Major::k>[] = " ";

// PTX wants every register named.
#define GPURT_SUMS_8 "%0, %1, %2, %3"
#define GPURT_SUMS_16 GPURT_SUMS_8 ", %4, %5, %6, %7"
#define GPURT_SUMS_24 GPURT_SUMS_16 ", %8, %9, %10, %11"
#define GPURT_SUMS_32 GPURT_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define GPURT_SUMS_48 GPURT_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define GPURT_SUMS_64 GPURT_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define GPURT_SUMS_80 GPURT_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define GPURT_SUMS_96 GPURT_SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define GPURT_SUMS_112 GPURT_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define GPURT_SUMS_128 GPURT_SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define GPURT_SUMS_144 GPURT_SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define GPURT_SUMS_160 GPURT_SUMS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define GPURT_SUMS_176 GPURT_SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define GPURT_SUMS_192 GPURT_SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define GPURT_SUMS_208 GPURT_SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define GPURT_SUMS_224 GPURT_SUMS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define GPURT_SUMS_240 GPURT_SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define GPURT_SUMS_256 GPURT_SUMS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define GPURT_BIND(i) "+f"((i < kBound ? d : unused)[i])
#define GPURT_BIND_4(i) GPURT_BIND(i), GPURT_BIND(i + 1), GPURT_BIND(i + 2), GPURT_BIND(i + 3)
#define GPURT_BIND_16(i) GPURT_BIND_4(i), GPURT_BIND_4(i + 4), GPURT_BIND_4(i + 8), GPURT_BIND_4(i + 12)
#define GPURT_BIND_64(i) GPURT_BIND_16(i), GPURT_BIND_16(i + 16), GPURT_BIND_16(i + 32), GPURT_BIND_16(i + 48)

#define GPURT_WGMMA(n)                                                                                 \
  if constexpr (kWidth == n)                                                                           \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %130, 0;\n"                                       \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k%131.f32.%132.%133"                          \
                 " {" GPURT_SUMS_##n "}, %128, %129, add, 1, 1 %134; }"                                \
                 : GPURT_BIND_64(0), GPURT_BIND_64(64)                                                 \
                 : "l"(a), "l"(b), "r"(int(add)), "n"(32 / sizeof(A)), "C"(kTypeName<A>), "C"(kTypeName<B>), \
                   "C"(kTransposes<sizeof(A), kMajorA, kMajorB>));

template <class A, class B, int kWidth, Major kMajorA, Major kMajorB, int kBound>
GPURT_INLINE void issue_wgmma(float* d, u64 a, u64 b, bool add) {
  static_assert((kWidth % kWidthStep == 0 || kWidth == 8 || kWidth == 24) && kWidth <= kMaxWidth);
  float unused[kMaxWidth / 2];
  GPURT_WGMMA(8) GPURT_WGMMA(24)
  GPURT_WGMMA(16) GPURT_WGMMA(32) GPURT_WGMMA(48) GPURT_WGMMA(64)
  GPURT_WGMMA(80) GPURT_WGMMA(96) GPURT_WGMMA(112) GPURT_WGMMA(128)
  GPURT_WGMMA(144) GPURT_WGMMA(160) GPURT_WGMMA(176) GPURT_WGMMA(192)
  GPURT_WGMMA(208) GPURT_WGMMA(224) GPURT_WGMMA(240) GPURT_WGMMA(256)
}

// sums = a * b, or with `add`, sums += a * b.
template <class A, class B, int kWidth, Major kMajorA, Major kMajorB>
GPURT_INLINE void wgmma(Sums& sums, Descriptor<kMajorA> a, Descriptor<kMajorB> b, int slice, bool add) {
  issue_wgmma<A, B, kWidth, kMajorA, kMajorB, kMaxWidth / 2>(sums.values, a.at(slice), b.at(slice), add);
}

// Adds a * b to the kWidth / 2 registers from `sums` on.
template <class T, int kWidth, Major kMajorA, Major kMajorB, int... kLayoutA, int... kLayoutB>
GPURT_INLINE void wgmma(float* sums, Window<kMajorA, kLayoutA...> a, Window<kMajorB, kLayoutB...> b) {
  issue_wgmma<T, T, kWidth, kMajorA, kMajorB, kWidth / 2>(sums, a.descriptor(), b.descriptor(), true);
}

#define GPURT_WGMMA_FROM_REGISTERS(n)                                                                  \
  if constexpr (kWidth == n)                                                                           \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %69, 0;\n"                                        \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.%70.%70"                              \
                 " {" GPURT_SUMS_##n "}, {%64, %65, %66, %67}, %68, add, 1, 1, 0; }"                   \
                 : GPURT_BIND_64(0)                                                                    \
                 : "r"(a.items[0]), "r"(a.items[1]), "r"(a.items[2]), "r"(a.items[3]), "l"(b.at(slice)), \
                   "r"(int(add)), "C"(kTypeName<T>));

// The same with A in registers, as pairs that are laid out like Sums of width 16.
template <class T, int kWidth>
GPURT_INLINE void wgmma(Sums& sums, Chunk<u32> a, Descriptor<Major::k> b, int slice, bool add) {
  static_assert(sizeof(T) == 2 && kWidth % kWidthStep == 0 && kWidth <= 128);
  constexpr int kBound = kMaxWidth / 2;
  float *d = sums.values, *unused = nullptr;
  GPURT_WGMMA_FROM_REGISTERS(16) GPURT_WGMMA_FROM_REGISTERS(32) GPURT_WGMMA_FROM_REGISTERS(48)
  GPURT_WGMMA_FROM_REGISTERS(64) GPURT_WGMMA_FROM_REGISTERS(80) GPURT_WGMMA_FROM_REGISTERS(96)
  GPURT_WGMMA_FROM_REGISTERS(112) GPURT_WGMMA_FROM_REGISTERS(128)
}

template <int kValue_>
struct Width {
  static constexpr int kValue = kValue_;
};

// Calls use(Width<N>()) for the narrowest N that covers `width`, found by bisection.
template <int kHigh, int kLow = kWidthStep, class Use>
GPURT_INLINE void at_width(int width, Use use) {
  constexpr int kMiddle = (kLow + kHigh) / 2 / kWidthStep * kWidthStep;
  if constexpr (kLow == kHigh) {
    use(Width<kLow>());
  } else if (width <= kMiddle) {
    at_width<kMiddle, kLow>(width, use);
  } else {
    at_width<kHigh, kMiddle + kWidthStep>(width, use);
  }
}

}  // namespace gpurt::hopper
