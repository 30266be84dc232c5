// An MMA atom is one warp's product of 16 x kDepth by kDepth x 16, accumulated in float32. It provides:
//   kDepth, kAccs        the k of one step, and how many of the 16 x 16 accumulator values a lane holds
//   load_a, load_b       a lane's fragment of an operand, from an OperandTile
//   multiply             acc += a * b
//   row, column          where a lane's i-th value lies; values 2j and 2j + 1 are neighbours in a row
//   kOwnRows, own_row    how many rows a lane's values lie in, and which of those holds the i-th
//   kRowLanes, kRowStep  how many lanes share a row, and how far apart they are
//   kKeepsLayout         whether `as_a` can turn an accumulator into an A fragment without going through shared memory
//   kPrefetches          whether a main loop should read one step's fragments during the step before
//
// Atom<T, kReduced> is the fastest that the device has for T. kReduced permits TF32 for float.
#pragma once

#include "gpurt/tile/shared_tile.cuh"

namespace gpurt {

// Plain multiply-adds: each lane owns two rows by kWidth adjacent columns.
template <class T>
struct PlainAtom {
  static constexpr int kDepth = 2, kAccs = 256 / kWarpSize, kWidth = kAccs / 2;
  static constexpr int kOwnRows = 2, kRowLanes = 16 / kWidth, kRowStep = 1;
  static constexpr bool kKeepsLayout = false;
#ifdef GPURT_CPU
  static constexpr bool kPrefetches = true;  // It gains nothing there, but lets that loop be tested without a GPU.
#else
  static constexpr bool kPrefetches = false;  // A stage has too many of these steps to unroll.
#endif

  template <int kCount>
  struct Fragment {
    float values[kCount][kDepth];
  };
  using A = Fragment<2>;
  using B = Fragment<kWidth>;

  static GPURT_CONSTEXPR int own_row(int i) { return i / kWidth; }
  static GPURT_INLINE int row(int i) { return lane_index() / (16 / kWidth) + i / kWidth * 8; }
  static GPURT_INLINE int column(int i) { return lane_index() % (16 / kWidth) * kWidth + i % kWidth; }

  template <class Tile>
  static GPURT_INLINE A load_a(Tile& tile, int first, int k) { return load<2>(tile, first, row(0), 8, k); }
  template <class Tile>
  static GPURT_INLINE B load_b(Tile& tile, int first, int k) { return load<kWidth>(tile, first, column(0), 1, k); }

  static GPURT_INLINE void multiply(float (&acc)[kAccs], const A& a, const B& b) {
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < kAccs; ++i) acc[i] += a.values[i / kWidth][k] * b.values[i % kWidth][k];
    }
  }

 private:
  // Reads along the tile's contiguous axis where it can, several elements at a time.
  template <int kCount, class Tile>
  static GPURT_INLINE Fragment<kCount> load(Tile& tile, int first, int mine, int step, int k) {
    Fragment<kCount> fragment;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int j = 0; j < kDepth; ++j) {
        T value;
        if constexpr (Tile::kMajor == Major::k) {
          value = reinterpret_cast<Vector<T, kDepth>&>(tile.element(first, mine + i * step, 0, k)).items[j];
        } else {
          value = step == 1 ? reinterpret_cast<Vector<T, kCount>&>(tile.element(first, mine, 0, k + j)).items[i]
                            : tile.element(first, mine + i * step, 0, k + j);
        }
        fragment.values[i][j] = convert<float>(value);
      }
    }
    return fragment;
  }
};

template <class T, bool kReduced>
struct Atom : PlainAtom<T> {};

}  // namespace gpurt

#if __CUDA_ARCH__ >= 800
#include "gpurt/vendor/cuda_atoms.cuh"
#elif defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#include "gpurt/vendor/hip_atoms.cuh"
#elif defined(__gfx1100__) || defined(__gfx1101__) || defined(__gfx1102__) || defined(__gfx1103__) || \
    defined(__gfx1150__) || defined(__gfx1151__) || defined(__gfx1152__) || defined(__gfx1153__) ||   \
    defined(__gfx1200__) || defined(__gfx1201__)
#include "gpurt/vendor/hip_wmma_atoms.cuh"
#endif
