#include "host/row/run.h"

#include "host/ffi/planning.h"
#include "host/row/planner.h"

namespace jax_norm {

ffi::Error run_rows(Call& call, const RowCall& rows, cudaStream_t stream) {
  const row::Problem& problem = rows.problem;
  row::Launch launch = {.places = row::lay_out_workspace(problem.shape, problem.sums,
                                                         problem.reductions, problem.real_words),
                        .stream = stream,
                        .is_double = problem.real_words == 2};
  launch.workspace = static_cast<char*>(call.workspace(launch.places.bytes));
  if (ffi::Error error = call.finish(); error.failure()) return error;

  const Device device = device_to_plan_for(rows.device);
  const auto count_clusters = [&](const row::Plan& plan) {
    launch.plan = plan;
    return launch.resident_clusters(rows.kernel_for(plan));
  };
  // The choice is that for aligned arrays, so that the launches do not depend on addresses.
  row::Problem aligned = problem;
  aligned.variant.aligned = aligned.aligned_columns = true;
  auto plan =
      remembered([&] { return row::make_plan(aligned, device, count_clusters); }, aligned, device);
  if (plan && problem != aligned) plan = row::lay_out(problem, device, *plan);
  if (!plan) return too_large();
  launch.plan = *plan;
  return from_cuda(rows.launch(launch));
}

}  // namespace jax_norm
