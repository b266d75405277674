#include "host/slab/run.h"

#include "host/cuda/device.h"
#include "host/ffi/planning.h"
#include "host/slab/planner.h"

namespace jax_norm {
namespace {

using slab::Mode;
using xla::ffi::Error;

// By default, a program for several devices leaves one multiprocessor in so many to collectives.
constexpr int kMultiprocessorsPerFreeOne = 8;

std::optional<slab::Plan> plan_for(const SlabCall& call, const Device& device, Mode mode) {
  return remembered([&] { return slab::make_plan(call.problem, device, mode); }, call.problem,
                    device, mode);
}

// This must be known before launching: a refused launch would end the recording of a CUDA graph.
bool are_all_resident(Kernel kernel, const slab::Plan& plan, const Device& real) {
  const auto query = [&] {
    int blocks = 0;
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, plan.threads(),
                                                  plan.shared_bytes);
    return blocks;
  };
  const int each = remembered(query, kernel, plan.threads(), plan.shared_bytes, real);
  return plan.blocks() <= each * real.multiprocessors;
}

Error run_split(const SlabCall& call, const Device& device, Mode mode) {
  std::optional<slab::Plan> plan = plan_for(call, device, mode);
  if (!plan) return too_large();
  const auto launch = [&](Mode which) {
    plan->mode = which;
    return call.launch({*plan, call.workspace, call.stream});
  };
  cudaError_t error = launch(mode);
  if (mode == Mode::kReduce) {
    if (!error && plan->blocks_per_slab > 1) error = launch(Mode::kMerge);
    if (!error && plan->copies > 1) error = launch(Mode::kPool);
  }
  return from_cuda(error);
}

}  // namespace

Error run_slabs(Call& attributes, const SlabCall& call, Mode mode) {
  const Device &real = call.device, device = device_to_plan_for(real);
  // The multiprocessors that a fused launch leaves to other streams. Its blocks may wait for each
  // other, and then it cannot start until all of them have a place.
  const int margin = attributes.optional_attribute<int32_t>("margin").value_or(
      attributes.flag("several_devices") ? device.multiprocessors / kMultiprocessorsPerFreeOne : 0);
  if (Error error = attributes.error(); error.failure()) return error;
  if (margin < 0 || margin >= device.multiprocessors) {
    return Error::InvalidArgument("jax_norm: JAX_NORM_LAUNCH_MARGIN must be from 0 to " +
                                  std::to_string(device.multiprocessors - 1) +
                                  " on this GPU, got " + std::to_string(margin));
  }
  if (mode != Mode::kFused) return run_split(call, device, mode);

  Device share = device;
  share.multiprocessors -= margin;
  if (const std::optional<slab::Plan> plan = plan_for(call, share, mode)) {
    if (!plan->cooperative() ||
        (device.has_cooperative_launch && are_all_resident(call.kernel_for(*plan), *plan, real))) {
      return from_cuda(call.launch({*plan, call.workspace, call.stream}));
    }
  }
  Error reduced = run_split(call, device, Mode::kReduce);
  return reduced.failure() ? reduced : run_split(call, device, Mode::kApply);
}

}  // namespace jax_norm
