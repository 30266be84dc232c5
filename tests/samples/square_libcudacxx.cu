#include <cstdint>
#include <cuda/atomic>
#include <cuda/std/complex>
#include <type_traits>

template <class Real>
__global__ std::enable_if_t<std::is_floating_point_v<Real>> square(cuda::std::complex<Real>* z, int32_t* outside) {
  z[threadIdx.x] *= z[threadIdx.x];
  if (cuda::std::norm(z[threadIdx.x]) > 1) cuda::atomic_ref<int32_t, cuda::thread_scope_device>(*outside).fetch_add(1);
}
