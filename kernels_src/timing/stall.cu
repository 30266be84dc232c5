// Keeps a stream busy, so that the host can queue the work that is to be timed before any of it starts.

constexpr long long kCounterMask = (1 << 20) - 1;  // RDNA 3 counts cycles in only 20 bits.

extern "C" __global__ void stall(long long cycles) {
#ifndef GPURT_CPU  // The cpu device has no cycle counter, and never needs a head start.
  for (long long last = clock64(); cycles > 0;) {
    long long now = clock64();
    cycles -= (now - last) & kCounterMask;
    last = now;
  }
#endif
}
