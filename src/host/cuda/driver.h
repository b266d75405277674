// The functions of CUDA's driver that load, inspect and launch kernels.
//
// The runtime has no way to launch loaded code that is documented for the drivers of CUDA 12.0,
// which the wheels support. So all kernels are launched through the driver's own functions.
// tests/host/test_oldest_driver.py lists the release that introduced everything that src/ calls.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace jax_norm {

struct Driver {
  decltype(&cuModuleLoadData) load_module;
  decltype(&cuModuleGetFunction) find_function;
  decltype(&cuFuncGetAttribute) get_attribute;
  decltype(&cuFuncSetAttribute) set_attribute;
  decltype(&cuOccupancyMaxActiveBlocksPerMultiprocessor) resident_blocks;
  decltype(&cuOccupancyMaxActiveClusters) resident_clusters;
  decltype(&cuLaunchKernelEx) launch;
};

// Must only be called once a call of the runtime has succeeded, which shows that there is a driver.
const Driver& driver();

// The two APIs give each error the same number.
inline cudaError_t as_runtime_error(CUresult result) { return static_cast<cudaError_t>(result); }

}  // namespace jax_norm
