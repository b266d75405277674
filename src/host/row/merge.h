// The small launches that finish what a row kernel's blocks left in the workspace.
#pragma once

#include <cuda_runtime_api.h>

#include "device/row/arrays.h"
#include "host/row/layout.h"

namespace jax_norm::row {

// Merges each streamed row's partials into its totals.
cudaError_t merge_rows(const Plan& plan, Reduction reduction, const Partial* partials, void* totals,
                       cudaStream_t stream);

struct ColumnMerge {
  int count = 0;
  const float* partials[kMaxSums];
  Array gradients[kMaxSums];
};

// Adds up the blocks' column partials, in a fixed order.
cudaError_t merge_columns(const Plan& plan, const ColumnMerge& merge, cudaStream_t stream);

}  // namespace jax_norm::row
