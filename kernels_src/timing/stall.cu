// Keeps a stream busy, so that the host can queue the work that is to be timed before any of it starts.

extern "C" __global__ void stall(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}
