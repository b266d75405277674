// The two custom calls of layer norm and RMS norm.
#include "host/ffi/handlers.h"
#include "host/row/run.h"
#include "host/row_norm/launch.h"

namespace jax_norm {
namespace {

using row::Array;
using enum Need;

constexpr const char* kParameterNames[row_norm::kParameters] = {
    "scale", "bias", "parallel_scale", "parallel_bias", "layer_scale", "pre_bias"};

// Reads what both directions have, and sizes the other arrays from x.
class Reader {
 public:
  Reader(Call& call, row_norm::Common& args) : call_(call), args_(args) {
    const auto sizes = call.shape_of_x("(..., rows, heads, width)");
    const int64_t shared = saved_programs::samples_sharing_parameters(call, sizes[0]);
    args.shape = {sizes[0] / shared, sizes[1] * shared, sizes[2], sizes[3]};
    args.centered = call.attribute<bool>("centered");
    args.activation = call.activation();
    args.epsilon = call.epsilon();
    args.scale_offset = call.attribute<float>("scale_offset");
    args.dropouts[0] = dropout("threshold", "gain");
    args.dropouts[1] = dropout("parallel_threshold", "parallel_gain");
    for (int i = 0; i < row_norm::kParameters; ++i) {
      args.parameters[i] = per_column(kParameterNames[i], /*is_result=*/false);
    }
    const bool drops = args.dropouts[0].threshold > 0 || args.dropouts[1].threshold > 0;
    args.seeds = per_row("seeds", only_if(drops, kRequired), /*is_result=*/false, ffi::U32, 2);
    args.row_scale = per_row("row_scale", kOptional, /*is_result=*/false, ffi::F32, 1);
  }

  Array input(std::string_view name, Need need = kOptional) {
    return array(name, need, /*is_result=*/false, args_.shape.all_rows());
  }

  Array output(std::string_view name) {
    return array(name, kOptional, /*is_result=*/true, args_.shape.all_rows());
  }

  Array per_column(std::string_view name, bool is_result) {
    return array(name, kOptional, is_result, args_.shape.samples * args_.shape.heads);
  }

  row::PerRow stats(Need need, bool is_result) {
    return per_row("stats", need, is_result, ffi::F32, args_.centered ? 2 : 1);
  }

 private:
  Array array(std::string_view name, Need need, bool is_result, int64_t rows) {
    const auto [data, dtype] = call_.floats(name, need, is_result, rows * args_.shape.width);
    return {data, dtype};
  }

  row::PerRow per_row(std::string_view name, Need need, bool is_result, ffi::DataType dtype,
                      int words) {
    void* data = call_.buffer(name, need, is_result, dtype, args_.shape.all_rows() * words);
    return data ? row::PerRow{data, words} : row::PerRow{};
  }

  row_norm::Dropout dropout(std::string_view threshold, std::string_view gain) {
    const row_norm::Dropout result = {call_.attribute<uint32_t>(threshold),
                                      call_.attribute<float>(gain)};
    call_.require(result.threshold < 65536, threshold, "must be below 65536");
    return result;
  }

  Call& call_;
  const row_norm::Common& args_;
};

template <class Args>
ffi::Error run(Call& call, Args& args, cudaStream_t stream) {
  RowCall rows = {.problem = problem_of(args),
                  .kernel_for = [&](const row::Plan& plan) { return kernel_for(args, plan); },
                  .launch = [&](const row::Launch& how) { return launch(args, how); }};
  if (const cudaError_t error = row::kernels().load(rows.device)) return from_cuda(error);
  return run_rows(call, rows, stream);
}

ffi::Error forward(Call& call, cudaStream_t stream) {
  row_norm::ForwardArgs args = {};
  Reader read(call, args);
  args.branches[0] = read.input("x", kRequired);
  args.branches[1] = read.input("parallel_x");
  args.residual = read.input("residual");
  args.y[0] = read.output("y");
  args.y[1] = read.output("parallel_y");
  args.stats = read.stats(kOptional, /*is_result=*/true);
  args.sum = read.output("sum");
  const DType sum_dtype = call.dtype_attribute("sum_dtype");
  call.require(!args.sum.data || args.sum.dtype == sum_dtype, "sum", "has the wrong dtype");
  args.sum.dtype = sum_dtype;
  return run(call, args, stream);
}

ffi::Error backward(Call& call, cudaStream_t stream) {
  row_norm::BackwardArgs args = {};
  Reader read(call, args);
  args.x = read.input("x", kRequired);
  args.stats = read.stats(kRequired, /*is_result=*/false);
  args.dy[0] = read.input("dy");
  args.dy[1] = read.input("dparallel_y");
  args.dsum = read.input("dsum");
  args.dbranches[0] = read.output("dx");
  args.dbranches[1] = read.output("dparallel_x");
  args.dresidual = read.output("dresidual");
  for (int i = 0; i < row_norm::kParameters; ++i) {
    args.dparameters[i] =
        read.per_column(std::string("d") + kParameterNames[i], /*is_result=*/true);
    if (row::always_merges_columns(args.shape)) call.allow_overlap(args.dparameters[i].data);
  }
  const bool needs_branches = args.dparameters[row_norm::kLayerScale].data;
  args.branches[0] = read.input("branch", needs_branches ? kRequired : kOptional);
  args.branches[1] = read.input("parallel_branch");
  return run(call, args, stream);
}

}  // namespace

Handlers row_norm_handlers() {
  constexpr auto load = load_set<row::kernels>;
  return {{"jax_norm_row_forward", kHandler<load, forward>},
          {"jax_norm_row_backward", kHandler<load, backward>}};
}

}  // namespace jax_norm
