// What only the custom calls in programs that 0.1.0 and 0.2.0 exported need. Those programs must
// give right values in every later release. frozen.cc guards the structs that their kernels read.
#pragma once

#include <cuda_runtime_api.h>

#include <map>

#include "host/ffi/call.h"

namespace jax_norm {

struct Handler;

namespace saved_programs {

// In 0.2.0 a call's target may be another than its handler, which the attribute `handler` then
// names. Returns that handler, or null. An unknown name is a failed check of the call.
const Handler* named_handler(Call& call);

// Returns how many adjacent samples of a row norm have the same parameters, and count as one.
int64_t samples_sharing_parameters(Call& call, int64_t samples);

// In 0.2.0, XLA may place a small result inside a larger array, where it is unaligned or lies over
// an operand. Each such result is written to spare room at the end of the workspace, and then
// copied to its place. Other programs have no spare room, and nothing is diverted.
class Diversion {
 public:
  explicit Diversion(Call& call);
  cudaError_t deliver(cudaStream_t stream) const;

 private:
  struct Copy {
    XLA_FFI_Buffer from;
    void* to;
    size_t bytes;
  };
  std::map<size_t, Copy> copies_;  // By the result's index. The call points into this.
};

}  // namespace saved_programs
}  // namespace jax_norm
