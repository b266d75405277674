// A kernel's handle, for built and generated kernels alike.
#pragma once

#include <compare>

#include "host/cuda/driver.h"

namespace jax_norm {

// At most one of the two members is set.
struct Kernel {
  const void* symbol = nullptr;  // A __global__ function of the extension. It serves every GPU.
  CUfunction loaded = nullptr;   // Code that has been loaded onto one GPU.

  auto operator<=>(const Kernel&) const = default;

  // Finds the driver's handle of the kernel on the calling thread's GPU.
  cudaError_t find(CUfunction& function) const {
    function = loaded;
    return loaded ? cudaSuccess : cudaGetFuncBySymbol(&function, symbol);
  }
};

}  // namespace jax_norm
