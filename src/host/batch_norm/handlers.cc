// Batch norm's six custom calls: fused, reduce and apply, in each direction. And group norm's
// two, which run the same kernels.
#include "host/batch_norm/launch.h"

#include "host/ffi/handlers.h"
#include "host/slab/run.h"

namespace jax_norm {
namespace {

using slab::Mode;
using enum Need;

// Reads what both directions have, and sizes the other arrays from x.
class Reader {
 public:
  Reader(Call& call, batch_norm::Common& args) : call_(call), args_(args) {
    const auto sizes = call.shape_of_x("(..., outer, channels, inner)");
    args.shape = {sizes[0], sizes[1], sizes[2], sizes[3]};
    elements_ = sizes[0] * sizes[1] * sizes[2] * sizes[3];
    args.inverse_count = 1.0 / (args.shape.outer * args.shape.inner);
    std::tie(args.x, args.x_dtype) = call.floats("x", kRequired, /*is_result=*/false, elements_);
    args.y_dtype = call.dtype_attribute("dtype");
    call.require(
        args.x_dtype == args.y_dtype || args.x_dtype == DType::kF32 || args.y_dtype == DType::kF32,
        "dtype", "must be x's, unless one of the two is float32");
    args.activation = call.activation();
    args.epsilon = call.epsilon();
    args.scale = parameter("scale");
    args.bias = parameter("bias");
    args.mask_bytes = batch_norm::mask_bytes(args.shape);
    args.tiled_mask = call.flag("tiled_gate");
    call.require(!args.tiled_mask || batch_norm::has_whole_tiles(args.shape), "tiled_gate",
                 "needs whole tiles");
  }

  void* input(std::string_view name, Need need, DType dtype) {
    return call_.buffer(name, need, /*is_result=*/false, to_ffi(dtype), elements_);
  }

  void* output(std::string_view name, Need need, DType dtype) {
    return call_.buffer(name, need, /*is_result=*/true, to_ffi(dtype), elements_);
  }

  float* per_channel(std::string_view name, Need need, bool is_result) {
    return static_cast<float*>(call_.buffer(name, need, is_result, ffi::F32, channels()));
  }

  uint8_t* relu_mask(Need need, bool is_result) {
    const int64_t bytes = args_.shape.samples * args_.mask_bytes;
    return static_cast<uint8_t*>(call_.buffer("gate", need, is_result, ffi::U8, bytes));
  }

  // The array may have values for each sample, or one set of values for all samples.
  batch_norm::Parameter parameter(std::string_view name) {
    const bool is_shared = call_.elements_of(name) == args_.shape.channels;
    const auto [data, dtype] = call_.floats(name, kOptional, /*is_result=*/false,
                                            is_shared ? args_.shape.channels : channels());
    return {data, dtype, is_shared};
  }

  int group() {
    const int32_t size = call_.attribute<int32_t>("group");
    const bool divides = size > 0 && size <= 512 && args_.shape.channels % size == 0;
    call_.require(divides, "group", "must divide the channels, and be at most 512");
    return size;
  }

 private:
  int64_t channels() const { return args_.shape.samples * args_.shape.channels; }

  Call& call_;
  const batch_norm::Common& args_;
  int64_t elements_ = 0;
};

template <class Args>
ffi::Error run(Call& call, Args& args, Mode mode, cudaStream_t stream) {
  SlabCall slabs = {.problem = problem_of(args),
                    .workspace = call.workspace(slab::kWorkspaceBytes),
                    .stream = stream,
                    .kernel_for = [&](const slab::Plan& plan) { return kernel_for(args, plan); },
                    .launch = [&](const slab::Launch& how) { return launch(args, how); }};
  if (ffi::Error error = call.finish(); error.failure()) return error;
  if (const cudaError_t error = slab::kernels().load(slabs.device)) return from_cuda(error);
  return run_slabs(call, slabs, mode);
}

template <Mode kMode>
ffi::Error forward(Call& call, cudaStream_t stream) {
  constexpr bool kReduces = kMode != Mode::kApply, kApplies = kMode != Mode::kReduce;
  batch_norm::ForwardArgs args = {};
  Reader read(call, args);
  args.residual = read.input("residual", only_if(kApplies, kOptional), args.y_dtype);
  args.shortcut.mean =
      read.per_channel("residual_mean", only_if(args.residual, kOptional), /*is_result=*/false);
  if (args.shortcut.mean) {
    args.shortcut.var = read.per_channel("residual_var", kRequired, /*is_result=*/false);
    args.shortcut.scale = read.parameter("residual_scale");
    args.shortcut.bias = read.parameter("residual_bias");
  }
  args.mean = read.per_channel("mean", kRequired, /*is_result=*/kReduces);
  args.var = read.per_channel("var", kRequired, /*is_result=*/kReduces);
  args.y = read.output("y", only_if(kApplies, kReduces ? kOptional : kRequired), args.y_dtype);
  const bool has_mask = args.y && args.residual && args.activation == Activation::kRelu;
  args.relu_mask = read.relu_mask(only_if(has_mask, kOptional), /*is_result=*/true);
  return run(call, args, args.y ? kMode : Mode::kReduce, stream);
}

template <Mode kMode>
ffi::Error backward(Call& call, cudaStream_t stream) {
  constexpr bool kReduces = kMode != Mode::kApply, kApplies = kMode != Mode::kReduce;
  batch_norm::BackwardArgs args = {};
  Reader read(call, args);
  args.frozen = kMode == Mode::kFused && call.attribute<bool>("frozen");
  if (kMode == Mode::kApply) {
    const float count = call.attribute<float>("count");
    call.require(count > 0, "count", "must be positive");
    args.inverse_count = 1 / count;
  }

  const Need for_silu = only_if(args.activation == Activation::kSilu, kOptional);
  args.residual = read.input("residual", for_silu, args.y_dtype);
  args.relu_mask = read.relu_mask(only_if(args.activation == Activation::kRelu, kOptional), false);
  args.mean = read.per_channel("mean", kRequired, /*is_result=*/false);
  args.var = read.per_channel("var", kRequired, /*is_result=*/false);
  args.dy = read.input("dy", kRequired, args.y_dtype);
  const Need through_moments = only_if(kApplies && !args.frozen, kOptional);
  args.dmean = read.per_channel("dmean", through_moments, /*is_result=*/false);
  args.dvar = read.per_channel("dvar", through_moments, /*is_result=*/false);
  args.dscale = read.per_channel("dscale", only_if(kReduces, kRequired), /*is_result=*/true);
  args.dbias = read.per_channel("dbias", only_if(kReduces, kRequired), /*is_result=*/true);
  args.dx = read.output("dx", only_if(kApplies, kOptional), args.x_dtype);
  const bool has_own_dresidual = args.relu_mask || args.residual;
  args.dresidual =
      read.output("dresidual", only_if(kApplies && has_own_dresidual, kOptional), args.y_dtype);

  const bool needs_one_pass = kReduces && (args.frozen || (!args.dx && !args.dresidual));
  return run(call, args, needs_one_pass ? Mode::kReduce : kMode, stream);
}

ffi::Error group_forward(Call& call, cudaStream_t stream) {
  batch_norm::ForwardArgs args = {};
  Reader read(call, args);
  args.group = read.group();
  args.pre_bias = read.parameter("pre_bias");
  args.mean = read.per_channel("mean", kRequired, /*is_result=*/true);
  args.var = read.per_channel("var", kRequired, /*is_result=*/true);
  args.excess = read.per_channel("excess", kOptional, /*is_result=*/true);
  args.y = read.output("y", kOptional, args.y_dtype);
  return run(call, args, args.y ? Mode::kFused : Mode::kReduce, stream);
}

ffi::Error group_backward(Call& call, cudaStream_t stream) {
  batch_norm::BackwardArgs args = {};
  Reader read(call, args);
  args.group = read.group();
  args.mean = read.per_channel("mean", kRequired, /*is_result=*/false);
  args.var = read.per_channel("var", kRequired, /*is_result=*/false);
  args.dy = read.input("dy", kRequired, args.y_dtype);
  args.dscale = read.per_channel("dscale", kRequired, /*is_result=*/true);
  args.dbias = read.per_channel("dbias", kRequired, /*is_result=*/true);
  args.dx = read.output("dx", kOptional, args.x_dtype);
  return run(call, args, args.dx ? Mode::kFused : Mode::kReduce, stream);
}

}  // namespace

Handlers batch_norm_handlers() {
  constexpr auto load = load_set<slab::kernels>;
  return {{"jax_norm_batch_forward", kHandler<load, forward<Mode::kFused>>},
          {"jax_norm_batch_stats", kHandler<load, forward<Mode::kReduce>>},
          {"jax_norm_batch_apply", kHandler<load, forward<Mode::kApply>>},
          {"jax_norm_batch_backward", kHandler<load, backward<Mode::kFused>>},
          {"jax_norm_batch_backward_reduce", kHandler<load, backward<Mode::kReduce>>},
          {"jax_norm_batch_backward_apply", kHandler<load, backward<Mode::kApply>>},
          {"jax_norm_group_forward", kHandler<load, group_forward>},
          {"jax_norm_group_backward", kHandler<load, group_backward>}};
}

}  // namespace jax_norm
