#include "bindings/run_slabs.h"

#include <map>
#include <tuple>

#include "bindings/device.h"
#include "kernels/slab/planner.h"

namespace jax_norm {
namespace {

using slab::Stage;
using xla::ffi::Error;

// Planning compares many candidates, which would take longer than a small kernel runs.
std::optional<slab::Plan> cached_plan(const slab::Problem& problem, const slab::Device& device,
                                      Stage stage) {
  constexpr size_t kCapacity = 4096;
  thread_local std::map<std::tuple<slab::Problem, slab::Device, Stage>, std::optional<slab::Plan>>
      plans;
  if (plans.size() >= kCapacity) plans.clear();
  const auto [entry, is_new] = plans.try_emplace({problem, device, stage});
  if (is_new) entry->second = slab::make_plan(problem, device, stage);
  return entry->second;
}

Error from_cuda(cudaError_t error) {
  if (error == cudaSuccess) return Error::Success();
  cudaGetLastError();  // Reported here, so that it does not surface in a later call.
  return Error::Internal(std::string("jax_norm: ") + cudaGetErrorString(error));
}

}  // namespace

Error run_slabs(const slab::Problem& problem, Stage stage, void* workspace, cudaStream_t stream,
                const std::function<cudaError_t(const slab::Launch&)>& launch) {
  slab::Device device;
  if (const cudaError_t error = query_device(device)) return from_cuda(error);
  std::optional<slab::Plan> plan = cached_plan(problem, device, stage);
  if (!plan) return Error::InvalidArgument("jax_norm: x is too large for this device's grid");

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
