// Fills the redzones on both sides of a buffer with a pattern, or checks them.
#include "gpurt/prelude.cuh"

using namespace gpurt;

constexpr int kBandBytes = GPURT_BAND_BYTES;

// The pattern is never 0 or 255, and it varies, so that a constant written over two or more bytes is always detected.
GPURT_INLINE u8 pattern(int distance) { return 0xa3 + distance % 29; }

// Fills the redzones if `report` is null. Otherwise report[side] gets kBandBytes minus the distance to the nearest
// overwritten byte.
extern "C" __global__ void bands(u8* first_band, u64 nbytes, int* report) {
  for (int distance = threadIdx.x; distance < kBandBytes; distance += blockDim.x) {
    for (int side = 0; side < 2; ++side) {
      u8& byte = first_band[side ? kBandBytes + nbytes + distance : kBandBytes - 1 - distance];
      if (!report) {
        byte = pattern(distance);
      } else if (byte != pattern(distance)) {
        atomicMax(report + side, kBandBytes - distance);
      }
    }
  }
}
