// Paints the guard bands on both sides of a buffer, or checks them.
#include "gpurt/prelude.cuh"

using namespace gpurt;

constexpr int kBandBytes = GPURT_BAND_BYTES;

// Never 0 or 255, and it varies, so that no constant passes for the pattern over two bytes.
GPURT_INLINE u8 pattern(int distance) { return 0xa3 + distance % 29; }

// Without a report it paints. Otherwise report[side] gets kBandBytes less the nearest damage's distance.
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
