// Chooses how many elements a thread moves at once. device/slab/plan.h defines the terms.
#pragma once

#include "host/slab/layout.h"

namespace jax_norm::slab {

struct Vectorization {
  int vector_size;  // 8, 4, 2 or 1. A vector of the widest array has at most 16 bytes.
  int copies;
  Shape shape;  // The shape with the copies counted as channels.
};

// `aligned` says that all arrays start on a multiple of 16 bytes.
Vectorization choose_vectorization(const Shape& shape, int widest_element_bytes, bool aligned);

}  // namespace jax_norm::slab
