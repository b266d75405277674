// Plans a slab kernel's launches for the current device, and makes them.
#pragma once

#include <functional>

#include "kernels/slab/launch.h"
#include "xla/ffi/api/ffi.h"

namespace jax_norm {

// `stage` is kFused, kReduce (with any merge and pool that it needs) or kApply.
xla::ffi::Error run_slabs(const slab::Problem& problem, slab::Stage stage, void* workspace,
                          cudaStream_t stream,
                          const std::function<cudaError_t(const slab::Launch&)>& launch);

}  // namespace jax_norm
