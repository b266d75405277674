// Loads kernels onto a GPU ahead of their first launch.
//
// CUDA would load each kernel at its first launch, and loading may wait for all work on the GPU. If
// that work is a collective which waits for this program on another GPU, neither ever ends. So the
// handlers load their kernels in XLA's `initialize` stage, before the program enqueues anything.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "host/cuda/device.h"
#include "host/cuda/kernel.h"

namespace jax_norm {

class KernelSet {
 public:
  // Must not be called after load().
  Kernel add(Kernel kernel) { return kernels_.emplace_back(kernel); }

  // Loads the kernels onto the calling thread's GPU, unless they are there already, and lets each
  // use all shared memory. `device` then says what these kernels can do on that GPU.
  cudaError_t load(Device& device);

  // What load() found out about a GPU, or nothing if it has not run there.
  std::optional<Device> loaded(int ordinal);

 private:
  // Each GPU has a lock of its own, so that one which is loading does not hold up the others.
  struct OnGpu {
    std::mutex mutex;
    std::optional<Device> device;
  };

  OnGpu& on_gpu(int ordinal);

  std::vector<Kernel> kernels_;
  std::mutex mutex_;
  std::map<int, OnGpu> gpus_;
};

// The handle of a __global__ function. Naming it here is what adds the function to the set, so no
// kernel can be launched that the set does not load.
template <KernelSet& (*kSet)(), auto kFunction>
inline const Kernel built = kSet().add({.symbol = reinterpret_cast<const void*>(kFunction)});

namespace slab {
KernelSet& kernels();
}

namespace row {
KernelSet& kernels();
}

}  // namespace jax_norm
