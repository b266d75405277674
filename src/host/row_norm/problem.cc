// Tells the planner what the kernels of layer norm and RMS norm move and need.
#include "host/row/slots.h"
#include "host/row_norm/launch.h"

namespace jax_norm::row_norm {
namespace {

bool has_scaled_branches(const Common& args) {
  return args.seeds.data || args.row_scale.data || args.parameters[kLayerScale].data;
}

// For each element, as counted in the machine code.
int count_instructions(const Common& args, bool backward) {
  const int dropouts = (args.dropouts[0].threshold != 0) + (args.dropouts[1].threshold != 0);
  return (args.centered ? 19 : 13) + 7 * backward + 30 * dropouts +
         6 * (args.activation == Activation::kSilu);
}

// Adds the small arrays. They come last, so that the inputs of x's size lie side by side.
template <class Args>
row::Problem finish(row::Slots& slots, Args& args, bool backward) {
  slots.input(args.seeds);
  slots.input(args.row_scale);
  for (Array& parameter : args.parameters) slots.table(parameter);

  row::Problem problem = slots.problem();
  const bool lean = is_lean(args, problem.variant);
  problem.resident_threads = row::kMaxThreads * resident_blocks(lean, backward);
  problem.best_block_threads = backward ? 256 : 96;
  problem.start_rows = lean ? 1 : 2;
  problem.instructions = count_instructions(args, backward);
  return problem;
}

}  // namespace

row::Problem problem_of(ForwardArgs& args) {
  args.joins = args.branches[1].data || args.residual.data || has_scaled_branches(args) ||
               args.parameters[kPreBias].data || args.sum.data ||
               args.sum.dtype != args.branches[0].dtype;
  for (int set = 0; set < 2; ++set) {
    if (!args.y[set].data)
      args.parameters[kScale + 2 * set] = args.parameters[kBias + 2 * set] = {};
  }

  row::Slots slots(args.shape);
  for (Array* input : {&args.branches[0], &args.branches[1], &args.residual}) slots.input(*input);
  for (const Array& output : {args.y[0], args.y[1], args.sum}) slots.output(output);
  return finish(slots, args, /*backward=*/false);
}

row::Problem problem_of(BackwardArgs& args) {
  if (!args.dparameters[kLayerScale].data) {
    args.branches[0] = args.branches[1] = args.parameters[kPreBias] = {};
  }
  const bool sums_branch = args.dparameters[kPreBias].data;
  if (!args.dbranches[0].data && !args.dbranches[1].data && !args.branches[0].data &&
      !sums_branch) {
    args.seeds = args.row_scale = {};
    args.parameters[kLayerScale] = {};
    args.dropouts[0] = args.dropouts[1] = {};
  }
  args.splits =
      args.dbranches[1].data || args.dresidual.data || sums_branch || has_scaled_branches(args);
  const bool passes_sum = args.splits || args.dbranches[0].data;
  if (!passes_sum) args.dsum = {};
  for (int set = 0; set < 2; ++set) {
    const int scale = kScale + 2 * set, bias = kBias + 2 * set;
    if (!passes_sum && !args.dparameters[scale].data && !args.dparameters[bias].data) {
      args.dy[set] = {};
    }
    if (!args.dy[set].data) args.parameters[scale] = {};
    if (!args.dy[set].data || args.activation == Activation::kNone) args.parameters[bias] = {};
  }
  if (!args.dy[0].data && !args.dy[1].data) args.x = {}, args.stats = {};

  row::Slots slots(args.shape);
  for (Array* input :
       {&args.x, &args.dy[0], &args.dy[1], &args.dsum, &args.branches[0], &args.branches[1]}) {
    slots.input(*input);
  }
  for (const Array& output : {args.dbranches[0], args.dbranches[1], args.dresidual}) {
    slots.output(output);
  }
  slots.input(args.stats);
  for (int i = kParameters - 1; i >= 0; --i) slots.sum(args.dparameters[i], i < kSumsInRegisters);
  return finish(slots, args, /*backward=*/true);
}

}  // namespace jax_norm::row_norm
