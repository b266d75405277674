// The small launches that finish what a row kernel's blocks left in the workspace.
#pragma once

#include <cuda_runtime_api.h>

#include "device/row/arrays.h"
#include "host/row/layout.h"

namespace jax_norm::row {

// Merges each streamed row's partials into its totals.
cudaError_t merge_rows(const Plan& plan, Reduction reduction, const void* partials, void* totals,
                       bool is_double, cudaStream_t stream);

struct ColumnMerge {
  int count = 0;
  const void* partials[kMaxSums];
  Array gradients[kMaxSums];
};

// Adds up the blocks' column partials, in a fixed order. Either all gradients are doubles, or none
// is.
cudaError_t merge_columns(const Plan& plan, const ColumnMerge& merge, cudaStream_t stream);

}  // namespace jax_norm::row
