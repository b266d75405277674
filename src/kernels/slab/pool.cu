// From the statistics of a flattened array's copies to those of its real channels.
#include "kernels/parts/reduce.cuh"
#include "kernels/slab/flatten.h"

namespace jax_norm::slab {
namespace {

constexpr int kWarps = 4;

// A warp a real channel. The arrays lie `stride` floats apart.
template <class Reducer>
__global__ void pool_kernel(const __grid_constant__ Flattening flat,
                            const __grid_constant__ Pool pool, const float* arrays,
                            int64_t stride) {
  const int index = blockIdx.x * kWarps + threadIdx.x / 32;
  const int sample = flat.by_channels.quotient(index), channel = flat.by_channels.remainder(index);
  if (sample >= flat.shape.samples) return;

  const int inner = flat.by_inner.value, row = flat.by_channels.value * inner;
  const float* first = arrays + sample * flat.shape.channels + channel * inner;
  const float origin = *first;
  float2 sum = {}, third = {};
#pragma unroll 4
  for (int copy = threadIdx.x % 32; copy < flat.copies; copy += 32) {
    const float* own = first + flat.by_inner.quotient(copy) * row + flat.by_inner.remainder(copy);
    sum += Reducer::to_sum({own[0], own[stride]}, 1.0f, origin);
    if (pool.results[2]) third.x += own[2 * stride];
  }
  const float2 total = Reducer::from_sum(sum_warp_rows(sum, 1), flat.copies, origin);
  if (pool.results[2]) third = sum_warp_rows(third, 1);
  if (threadIdx.x % 32 != 0) return;
  pool.results[0][index] = total.x;
  pool.results[1][index] = pool.are_moments ? total.y / flat.copies : total.y;
  if (pool.results[2]) pool.results[2][index] = third.x / flat.copies;
}

}  // namespace

cudaError_t pool_copies(const Flattening& flat, const Pool& pool, void* workspace,
                        cudaStream_t stream) {
  const int blocks = ceil_div(flat.shape.samples * flat.by_channels.value, kWarps);
  const auto kernel = pool.are_moments ? pool_kernel<Moments> : pool_kernel<Sums>;
  kernel<<<blocks, kWarps * 32, 0, stream>>>(flat, pool, flat.array(workspace, 0),
                                             flat.array_floats());
  return cudaGetLastError();
}

}  // namespace jax_norm::slab
