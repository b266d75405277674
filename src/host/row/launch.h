// The launches of a row kernel.
#pragma once

#include "host/cuda/launch.h"
#include "host/row/merge.h"

namespace jax_norm::row {

// In each method, `Args` must be the type that the kernel's Op names as its Args.
struct Launch {
  Plan plan;
  char* workspace;
  Workspace places;
  cudaStream_t stream;
  bool is_double = false;

  // How many of the plan's clusters the device runs at one time.
  int resident_clusters(Kernel kernel) const { return config().resident_clusters(kernel); }

  template <class Args>
  cudaError_t run(Kernel kernel, const Args& args) const {
    return config().launch(kernel, args, plan);
  }

  // Reduces the parts of streamed rows, merges them, and applies the totals. The last launch starts
  // where the first one ended, which L2 still has.
  template <class Args>
  cudaError_t run_streamed(Kernel kernel, Args reduce, Args apply, Reduction reduction) const {
    auto* partials = reinterpret_cast<Partial*>(workspace + places.row_partials);
    void* totals = workspace + places.row_totals;
    reduce.pass = {Mode::kReduce, partials};
    apply.pass = {Mode::kApply, nullptr, {totals, 2, plan.buffer_bytes - kUnitStride}};

    cudaError_t error = run(kernel, reduce);
    if (!error) error = merge_rows(plan, reduction, partials, totals, is_double, stream);
    return error ? error : config().launch(kernel, apply, reverse(plan));
  }

  // If several blocks contribute to a parameter's gradient, points `gradient` to a place in the
  // workspace for their partials, and adds it to `merge`.
  void divert(Array& gradient, ColumnMerge& merge) const {
    const bool merges = plan.column_partials() > 1 || always_merges_columns(plan.shape);
    if (!gradient.data || !merges) return;
    void* partials = workspace + merge.count * places.sum_bytes;
    merge.partials[merge.count] = partials;
    merge.gradients[merge.count++] = gradient;
    gradient = {partials, DType::kF32, gradient.slot};
  }

  LaunchConfig config() const {
    LaunchConfig config(plan.blocks(), plan.threads(), plan.shared_bytes, stream);
    if (plan.clustered) config.make_clusters(plan.parts);
    return config;
  }
};

}  // namespace jax_norm::row
