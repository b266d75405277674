// Batch norm's side of the slab planner and launcher.
#pragma once

#include "device/batch_norm/args.h"
#include "host/slab/launch.h"
#include "host/slab/layout.h"

namespace jax_norm::batch_norm {

// These also note in `args` whether the inputs are aligned.
slab::Problem problem_of(ForwardArgs& args);
slab::Problem problem_of(BackwardArgs& args);

Kernel kernel_for(const ForwardArgs& args, const slab::Plan& plan);
Kernel kernel_for(const BackwardArgs& args, const slab::Plan& plan);

cudaError_t launch(const ForwardArgs& args, const slab::Launch& launch);
cudaError_t launch(const BackwardArgs& args, const slab::Launch& launch);

}  // namespace jax_norm::batch_norm
