// The little of HIP's dialect that gpurt's kernels use, for a clang that has no ROCm beside it.
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))

struct AlongX {
  unsigned x;
};
#define threadIdx (AlongX{__builtin_amdgcn_workitem_id_x()})
#define blockIdx (AlongX{__builtin_amdgcn_workgroup_id_x()})
#define blockDim (AlongX{__builtin_amdgcn_workgroup_size_x()})
#define gridDim (AlongX{__builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x()})

__device__ inline void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

#define clock64 __builtin_readcyclecounter
#define fmaf __builtin_fmaf
#define fabsf __builtin_fabsf
#define expf __builtin_expf
#define __expf __builtin_expf
#define __fdividef(a, b) ((a) / (b))
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __clz(x) ((x) ? __builtin_clz(x) : 32)
__device__ double exp(double);  // for ROCm's device library to supply; only its callers are compiled here

template <class T>
__device__ T atomicAdd(T* word, T value) { return __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }
template <class T>
__device__ T atomicMax(T* word, T value) { return __atomic_fetch_max(word, value, __ATOMIC_RELAXED); }
