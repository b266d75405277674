#include <algorithm>
#include <bit>

#include "device/parts/elementwise.cuh"
#include "device/parts/reduce.cuh"
#include "device/parts/vector.cuh"
#include "host/cuda/launch.h"
#include "host/row/merge.h"

namespace jax_norm::row {
namespace {

constexpr int kMergeThreads = 256;
constexpr int64_t kMaxMergeBlocks = 1 << 16;

// Each warp merges one row. A row can have 2^19 parts, of which the first may be an outlier, so the
// sums are doubles.
template <class T, Reduction kReduction>
__global__ void merge_rows_kernel(const PartialOf<T>* partials, T* totals, int64_t rows, int parts,
                                  double width) {
  constexpr bool kMoments = kReduction == Reduction::kMoments, kMax = kReduction == Reduction::kMax;
  const auto merge = [](double a, double b) { return kMax ? maximum(T(a), T(b)) : a + b; };
  constexpr int kWarps = kMergeThreads / 32;
  for (int64_t row = blockIdx.x * kWarps + threadIdx.x / 32; row < rows;
       row += gridDim.x * kWarps) {
    const PartialOf<T>* own = partials + row * parts;
    const double origin = own[0].x;
    double x = 0, y = kMax ? own[0].y : 0;
#pragma unroll 4
    for (int part = threadIdx.x % 32; part < parts; part += 32) {
      const PartialOf<T> partial = own[part];
      const double delta = partial.x - origin;
      x += kMoments ? partial.count * delta : partial.x;
      y = merge(y, kMoments ? partial.y + partial.count * delta * delta : partial.y);
    }
    for (int distance = 1; distance < 32; distance *= 2) {
      x += __shfl_xor_sync(kWholeWarp, x, distance);
      y = merge(y, __shfl_xor_sync(kWholeWarp, y, distance));
    }
    if (kMoments) {
      const double delta = x / width, squares = y - x * delta;
      x = origin + delta;
      y = squares < 0 ? 0 : squares;
    }
    if (threadIdx.x % 32 == 0) totals[2 * row] = x, totals[2 * row + 1] = y;
  }
}

// Partials are (samples, depth, columns). A block takes blockDim.x columns, and its blockDim.y
// layers of threads share the depth.
template <class Sum>
__global__ void merge_columns_kernel(const __grid_constant__ ColumnMerge merge, int64_t samples,
                                     int depth, int64_t columns) {
  constexpr int kLoads = 8;  // The loads in flight in each thread. Latency limits this launch.
  __shared__ Sum layers[1024 / 32][32];
  const int flat = threadIdx.y * blockDim.x + threadIdx.x;
  const int warps = blockDim.x * blockDim.y / 32;
  const int64_t column = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  for (int64_t sample = blockIdx.z; sample < samples; sample += gridDim.z) {
    const Sum* from =
        static_cast<const Sum*>(merge.partials[blockIdx.y]) + sample * depth * columns + column;
    Sum sum = 0;
    for (int first = threadIdx.y; column < columns && first < depth; first += kLoads * blockDim.y) {
      Sum terms[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int layer = first + i * blockDim.y;
        terms[i] = layer < depth ? __ldcs(from + layer * columns) : 0.0f;
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) sum += terms[i];
    }
    for (int distance = blockDim.x; distance < 32; distance *= 2) {
      sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    }
    layers[flat / 32][flat % 32] = sum;
    __syncthreads();
    if (threadIdx.y == 0 && column < columns) {
      for (int warp = 1; warp < warps; ++warp) sum += layers[warp][flat];
      const Array& gradient = merge.gradients[blockIdx.y];
      const auto write = [&]<class T>(T) {
        static_cast<T*>(gradient.data)[sample * columns + column] = static_cast<T>(sum);
      };
      kIsSame<Sum, double> ? write(sum) : with_type(gradient.dtype, write);
    }
    __syncthreads();
  }
}

template <class T>
Kernel kernel_for_rows(Reduction reduction) {
  using enum Reduction;
  return reduction == kMoments ? built<kernels, merge_rows_kernel<T, kMoments>>
         : reduction == kMax   ? built<kernels, merge_rows_kernel<T, kMax>>
                               : built<kernels, merge_rows_kernel<T, kSums>>;
}

}  // namespace

cudaError_t merge_rows(const Plan& plan, Reduction reduction, const void* partials, void* totals,
                       bool is_double, cudaStream_t stream) {
  const int64_t rows = plan.shape.all_rows();
  const int blocks = std::min(ceil_div(rows, kMergeThreads / 32), kMaxMergeBlocks);
  const Kernel kernel = (is_double ? kernel_for_rows<double> : kernel_for_rows<float>)(reduction);
  const double width = plan.shape.width / (1 + is_double);
  return LaunchConfig(blocks, kMergeThreads, 0, stream)
      .launch(kernel, partials, totals, rows, plan.parts, width);
}

cudaError_t merge_columns(const Plan& plan, const ColumnMerge& merge, cudaStream_t stream) {
  if (merge.count == 0) return cudaSuccess;
  const bool is_double = merge.gradients[0].dtype == DType::kF64;
  const int64_t columns = plan.shape.heads * plan.shape.width / (1 + is_double);
  const int depth = plan.column_partials();
  // Few columns go to narrow blocks, a 32-byte sector wide, so that more multiprocessors help.
  const unsigned tile = columns * plan.shape.samples * merge.count >= 4096 ? 32 : 8;
  const unsigned layers = std::clamp(std::bit_ceil<unsigned>(ceil_div(depth, 8)), 4u, 1024 / tile);
  const dim3 grid(ceil_div(columns, tile), merge.count,
                  std::min<int64_t>(plan.shape.samples, 65535));
  const Kernel kernel = is_double ? built<kernels, merge_columns_kernel<double>>
                                  : built<kernels, merge_columns_kernel<float>>;
  return LaunchConfig(grid, dim3(tile, layers), 0, stream)
      .launch(kernel, merge, plan.shape.samples, depth, columns);
}

}  // namespace jax_norm::row
