// Chooses how many elements a thread moves at once. plan.h defines the terms.
#pragma once

#include "kernels/slab/plan.h"

namespace jax_norm::slab {

struct Packing {
  int pack;  // 8, 4 or 1, and at most 16 bytes of the widest array.
  int copies;
  Shape shape;  // With the copies as channels.
};

// `aligned` says that all arrays start on a multiple of 16 bytes.
Packing choose_packing(const Shape& shape, int widest_element_bytes, bool aligned);

}  // namespace jax_norm::slab
