#include "bindings/run_slabs.h"

#include "bindings/device.h"
#include "bindings/planning.h"
#include "kernels/slab/planner.h"

namespace jax_norm {

using slab::Stage;
using xla::ffi::Error;

Error run_slabs(const slab::Problem& problem, Stage stage, void* workspace, cudaStream_t stream,
                const std::function<cudaError_t(const slab::Launch&)>& launch) {
  Device device;
  if (const cudaError_t error = query_device(device)) return from_cuda(error);
  std::optional<slab::Plan> plan =
      remembered([&] { return slab::make_plan(problem, device, stage); }, problem, device, stage);
  const auto split = [&] {
    Error reduced = run_slabs(problem, Stage::kReduce, workspace, stream, launch);
    return reduced.failure() ? reduced
                             : run_slabs(problem, Stage::kApply, workspace, stream, launch);
  };
  if (!plan) return stage == Stage::kFused ? split() : too_large();

  const auto launch_stage = [&](Stage which) {
    plan->stage = which;
    return launch({*plan, device.shared_bytes, workspace, stream});
  };
  cudaError_t error = launch_stage(stage);
  if (error == cudaErrorCooperativeLaunchTooLarge) {
    // This process has only a part of the GPU, as under MPS. The split stages need no barrier.
    cudaGetLastError();
    return split();
  }
  if (stage == Stage::kReduce) {
    if (!error && plan->team > 1) error = launch_stage(Stage::kMerge);
    if (!error && plan->copies > 1) error = launch_stage(Stage::kPool);
  }
  return from_cuda(error);
}

}  // namespace jax_norm
