// Launches a kernel that a KernelSet has loaded. Nothing here waits for the GPU.
#pragma once

#include <cuda_runtime_api.h>

#include "host/cuda/kernel_set.h"

namespace jax_norm {

class LaunchConfig {
 public:
  LaunchConfig(dim3 blocks, dim3 threads, unsigned shared_bytes, cudaStream_t stream)
      : config_{blocks.x,  blocks.y,  blocks.z,     threads.x,
                threads.y, threads.z, shared_bytes, stream} {}

  // A launch takes one of these two at most.
  void make_cooperative() { add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1; }
  void make_clusters(unsigned blocks) {
    add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {blocks, 1, 1};
  }

  // The arguments must have exactly the types of the kernel's parameters.
  template <class... Args>
  cudaError_t launch(Kernel kernel, const Args&... args) {
    const void* pointers[] = {&args...};
    CUfunction function;
    if (const cudaError_t error = kernel.find(function)) return error;
    return as_runtime_error(
        driver().launch(finished(), function, const_cast<void**>(pointers), nullptr));
  }

  // How many clusters the device runs at one time, or 0 if it runs none.
  int resident_clusters(Kernel kernel) {
    int count = 0;
    CUfunction function;
    return kernel.find(function) || driver().resident_clusters(&count, function, finished())
               ? 0
               : count;
  }

 private:
  CUlaunchAttributeValue& add(CUlaunchAttributeID id) {
    attribute_.id = id;
    config_.numAttrs = 1;
    return attribute_.value;
  }

  const CUlaunchConfig* finished() {
    config_.attrs = &attribute_;
    return &config_;
  }

  CUlaunchConfig config_;
  CUlaunchAttribute attribute_ = {};
};

}  // namespace jax_norm
