// Launches a kernel that may need all of a multiprocessor's shared memory.
#pragma once

#include <cuda_runtime.h>

namespace jax_norm {

class LaunchConfig {
 public:
  LaunchConfig(unsigned blocks, int threads, int shared_bytes, cudaStream_t stream) {
    config_.gridDim = blocks;
    config_.blockDim = threads;
    config_.dynamicSmemBytes = shared_bytes;
    config_.stream = stream;
  }

  // A launch takes one of these two at most.
  void make_cooperative() { add(cudaLaunchAttributeCooperative).cooperative = 1; }
  void make_clusters(unsigned blocks) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {blocks, 1, 1};
  }

  // `shared_limit` is the device's: host threads that share a kernel must not lower it for each
  // other.
  template <class Kernel, class... Args>
  cudaError_t launch(Kernel kernel, int shared_limit, const Args&... args) {
    if (const cudaError_t error = prepare(kernel, shared_limit)) return error;
    return cudaLaunchKernelEx(&config_, kernel, args...);
  }

  // How many clusters the device runs at one time, or 0 if it runs none.
  template <class Kernel>
  int resident_clusters(Kernel kernel, int shared_limit) {
    int count = 0;
    if (prepare(kernel, shared_limit) || cudaOccupancyMaxActiveClusters(&count, kernel, &config_)) {
      cudaGetLastError();
      return 0;
    }
    return count;
  }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attribute_.id = id;
    config_.numAttrs = 1;
    return attribute_.val;
  }

  template <class Kernel>
  cudaError_t prepare(Kernel kernel, int shared_limit) {
    config_.attrs = &attribute_;
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit);
  }

  cudaLaunchConfig_t config_ = {};
  cudaLaunchAttribute attribute_ = {};
};

}  // namespace jax_norm
