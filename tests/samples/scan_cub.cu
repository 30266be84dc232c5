#include <cub/block/block_scan.cuh>

extern "C" __global__ void scan(int* values) {
  using Scan = cub::BlockScan<int, 128>;
  __shared__ typename Scan::TempStorage storage;
  int& value = values[blockIdx.x * 128 + threadIdx.x];
  int total;
  Scan(storage).InclusiveSum(value, total);
  value = total;
}
