// Plans a slab kernel's launches for the current device, and makes them.
#pragma once

#include <functional>

#include "host/cuda/kernel_set.h"
#include "host/ffi/call.h"
#include "host/slab/launch.h"
#include "host/slab/layout.h"

namespace jax_norm {

struct SlabCall {
  slab::Problem problem;
  Device device;  // What the kernels can do on this GPU.
  void* workspace;
  cudaStream_t stream;
  std::function<Kernel(const slab::Plan&)> kernel_for;
  std::function<cudaError_t(const slab::Launch&)> launch;
};

// `mode` is kFused, kReduce (with any merge and pool that it needs) or kApply. The custom call's
// attributes give the launch margin.
ffi::Error run_slabs(Call& attributes, const SlabCall& call, slab::Mode mode);

}  // namespace jax_norm
