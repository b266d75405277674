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
  if (!plan) return too_large();

  cudaError_t error = launch({*plan, device.shared_bytes, workspace, stream});
  if (error == cudaErrorCooperativeLaunchTooLarge) {
    // This process has only a part of the GPU, as under MPS. The split stages need no barrier.
    cudaGetLastError();
    Error reduced = run_slabs(problem, Stage::kReduce, workspace, stream, launch);
    if (reduced.failure()) return reduced;
    return run_slabs(problem, Stage::kApply, workspace, stream, launch);
  }
  if (error == cudaSuccess && stage == Stage::kReduce && plan->team > 1) {
    plan->stage = Stage::kMerge;
    error = launch({*plan, device.shared_bytes, workspace, stream});
  }
  return from_cuda(error);
}

}  // namespace jax_norm
