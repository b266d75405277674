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

// Blocks that wait for each other cannot start until all have a place, so such a launch leaves a
// margin of multiprocessors to other streams. Any other launch may use all of them.
std::optional<slab::Plan> fused_plan(const slab::Problem& problem, const Device& device,
                                     int margin) {
  const auto make = [&] {
    Device share = device;
    share.multiprocessors -= margin;
    const auto in_share = slab::make_plan(problem, share, Mode::kFused);
    slab::Problem alone = problem;
    alone.may_cooperate = false;
    const auto on_all = margin > 0 ? slab::make_plan(alone, device, Mode::kFused) : std::nullopt;
    const bool is_faster = on_all && in_share &&
                           estimate(problem, device, *on_all) < estimate(problem, share, *in_share);
    return is_faster ? on_all : in_share;
  };
  return remembered(make, problem, device, margin);
}

// This must be known before launching: a refused launch would end the recording of a CUDA graph.
bool are_all_resident(Kernel kernel, const slab::Plan& plan, const Device& real) {
  const auto query = [&] {
    int blocks = 0;
    CUfunction function;
    if (!kernel.find(function))
      driver().resident_blocks(&blocks, function, plan.threads(), plan.shared_bytes);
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
  const int margin = attributes.optional_attribute<int32_t>("margin").value_or(
      attributes.flag("several_devices") ? device.multiprocessors / kMultiprocessorsPerFreeOne : 0);
  if (Error error = attributes.error(); error.failure()) return error;
  if (margin < 0 || margin >= device.multiprocessors) {
    return Error::InvalidArgument("jax_norm: JAX_NORM_LAUNCH_MARGIN must be from 0 to " +
                                  std::to_string(device.multiprocessors - 1) +
                                  " on this GPU, got " + std::to_string(margin));
  }
  if (mode != Mode::kFused) return run_split(call, device, mode);

  if (const std::optional<slab::Plan> plan = fused_plan(call.problem, device, margin)) {
    if (!plan->cooperative() ||
        (device.has_cooperative_launch && are_all_resident(call.kernel_for(*plan), *plan, real))) {
      return from_cuda(call.launch({*plan, call.workspace, call.stream}));
    }
  }
  Error reduced = run_split(call, device, Mode::kReduce);
  return reduced.failure() ? reduced : run_split(call, device, Mode::kApply);
}

}  // namespace jax_norm
