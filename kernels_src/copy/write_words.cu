// Writes a few words that travel in the launch itself. Unlike a copy from the host, that never
// waits for the stream, and a captured graph keeps the values.
struct Words {
  unsigned values[GPURT_WORDS];
};

extern "C" __global__ void write_words(unsigned* to, const Words words, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = words.values[i];
}
