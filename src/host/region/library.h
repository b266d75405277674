// Loads the generated kernels that custom calls carry as attributes.
#pragma once

#include <cuda_runtime_api.h>

#include "host/cuda/kernel_set.h"
#include "host/ffi/call.h"

namespace jax_norm::region {

struct Loaded {
  Kernel kernel;
  int registers;  // For each thread.
  Device device;
};

// Loads the call's kernel onto the calling thread's GPU, unless it is there already. It takes the
// machine code if that is for this GPU, and otherwise the PTX. Kernels are never unloaded.
ffi::ErrorOr<Loaded> load(Call& call);

// The same, for XLA's `initialize` stage.
ffi::Error load_generated(Call& call);

}  // namespace jax_norm::region
