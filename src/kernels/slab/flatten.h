// Gives whole packs to an array whose innermost run is not a multiple of 4.
//
// A few adjacent (channels, inner) rows are together a multiple of a pack. Taken as one flat row,
// each of their elements is a channel of its own: a *copy* of a real one. The split stages run on
// that, and between them a small launch pools the copies' statistics.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>

#include "kernels/slab/plan.h"

namespace jax_norm::slab {

constexpr int kPooledArrays = 3;

struct Flattening {
  int copies = 0;  // Of each real channel. 0 if nothing is flattened.
  Shape shape;
  Divisor by_channels, by_inner;  // The real ones.

  int64_t array_floats() const { return shape.samples * shape.channels; }
  // After the mailboxes, the workspace has the copies' statistics.
  int64_t workspace_bytes() const {
    return kWorkspaceBytes + kPooledArrays * array_floats() * sizeof(float);
  }
  float* array(void* workspace, int index) const {
    return static_cast<float*>(workspace) + kWorkspaceBytes / sizeof(float) +
           index * array_floats();
  }

#ifdef __CUDACC__
  __device__ int channel_of(int copy) const {
    return by_channels.remainder(by_inner.quotient(copy));
  }
#endif
};

// Nothing, where the array has whole packs, or cannot get them, or is too small to gain by them.
std::optional<Flattening> flatten(const Shape& shape, int group);

// Where the pooled arrays go. The first two are a mean and a variance, or else two sums. The third
// is optional, and is averaged.
struct Pool {
  bool are_moments;
  float* results[kPooledArrays];
};

cudaError_t pool_copies(const Flattening& flat, const Pool& pool, void* workspace,
                        cudaStream_t stream);

}  // namespace jax_norm::slab
