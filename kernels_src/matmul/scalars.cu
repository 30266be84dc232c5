// Computes a BLAS library's alpha and beta from scales that are on the device. Absent scales are null.
extern "C" __global__ void scalars(float* out, const float* first, const float* second, const float* divisor,
                                   float alpha, float beta) {
  out[0] = alpha * (first ? *first : 1) * (second ? *second : 1) / (divisor ? *divisor : 1);
  out[4] = beta;
}
