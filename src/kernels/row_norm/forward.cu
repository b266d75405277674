#include "kernels/parts/activation.cuh"
#include "kernels/row/columns.cuh"
#include "kernels/row/launch.cuh"
#include "kernels/row/team.cuh"
#include "kernels/row_norm/dropout.cuh"

namespace jax_norm::row_norm {
namespace {

using namespace row;

__host__ __device__ bool measures(const ForwardArgs& args) {
  return args.y[0].data || args.y[1].data || args.stats.data;
}

// The sum, as its dtype holds it.
template <Variant K>
__device__ void join(const ForwardArgs& args, const Tables<K>& tables, const Row<K>& row,
                     Values& sum) {
  const Flags kept[] = {kept_in_row(args, 0, row), kept_in_row(args, 1, row)};
  add_branches(args, row, kept, sum);
  if (args.row_scale.data) {
    const float factor = row.read_floats(args.row_scale).x;
    each_element([&](int i) { sum[i] *= factor; });
  }
  tables.multiply(args.parameters[kLayerScale], sum);
  if (args.residual.data) {
    Values residual;
    row.read(args.residual, residual);
    each_element([&](int i) { sum[i] += residual[i]; });
  }
  with_type(args.sum.dtype, [&]<class T>(T) { round_to<T>(sum); });
}

// The mean of this block's part of a row, and the squared deviations from it. RMS norm takes 0 for
// the mean.
__device__ float2 measure(bool centered, Team& team, Flags valid, const Values& values) {
  if (!centered) {
    float squares[1] = {sum_of([&](int i) { return values[i] * values[i]; })};
    team.sum(squares);
    return {0.0f, squares[0]};
  }
  // The first estimate is only an origin: the second sum corrects its rounding.
  float total[1] = {sum_of([&](int i) { return values[i]; })};
  team.sum(total);
  const float origin = total[0] * team.inverse_columns;
  Values deviations;
  each_element([&](int i) { deviations[i] = values[i] - origin; });
  keep_only(valid, deviations);
  float sums[2] = {sum_of([&](int i) { return deviations[i]; }),
                   sum_of([&](int i) { return deviations[i] * deviations[i]; })};
  team.sum(sums);
  return Moments::from_sum({sums[0], sums[1]}, team.columns, origin);
}

template <int kPack, bool kLean>
__global__ __launch_bounds__(kMaxThreads, full_blocks(kLean, false)) void forward(
    const __grid_constant__ ForwardArgs given, const __grid_constant__ Plan plan) {
  constexpr Variant K = {kPack, kLean};
  const ForwardArgs args = K.lean ? given.without_rare_fusions() : given;
  const Place place(plan, K.pack);
  const Share<K> share(plan, place.part, place.thread, place.phase);
  const Tables<K> tables(plan, place, share);
  Team team(plan, place);
#pragma unroll 1
  for (const Array& parameter : given.parameters) tables.fetch(parameter);

  const auto fetch = [&](const Row<K>& row) {
    const CachePolicy policy = args.pass.stage == Stage::kReduce ? later_use() : last_use();
    row.fetch(args.branches[0], policy);
    row.fetch(args.pass.totals);
    if (!args.joins) return;
    row.fetch(args.branches[1], policy);
    row.fetch(args.residual, policy);
    row.fetch(args.seeds);
    row.fetch(args.row_scale);
  };

  const auto prepare = [&] {
#pragma unroll 1
    for (int i = 0; i < kParameters; ++i) tables.convert(given.parameters[i], given.offset_of(i));
    __syncthreads();
    team.open();
  };

  const auto work = [&](const Row<K>& row) {
    Values values;
    if (args.joins) {
      join(args, tables, row, values);
      row.write(args.sum, values);
      if (!measures(args)) return;
    } else {
      row.read(args.branches[0], values);
    }
    keep_only(share.valid, values);
    const auto [mean, squares] = team.totals<Moments>(
        args.pass, row, [&] { return measure(args.centered, team, share.valid, values); });
    if (args.pass.stage == Stage::kReduce) return;

    const float inverse_std = rsqrtf(fmaf(squares, plan.inverse_width, args.epsilon));
    if (args.stats.data && row.exists && place.thread == 0 && place.part == 0) {
      float* stats = static_cast<float*>(args.stats.data) + row.index * args.stats.words;
      stats[0] = inverse_std;
      if (args.centered) stats[1] = mean;
    }
    each_element([&](int i) { values[i] = (values[i] - mean) * inverse_std; });
    const auto finish = [&](int set, Values& y) {
      tables.multiply(args.parameters[kScale + 2 * set], y);
      tables.add(args.parameters[kBias + 2 * set], y);
      activate(args.activation, y);
      row.write(args.y[set], y);
    };
    if (args.y[1].data) {
      Values copy;
      each_element([&](int i) { copy[i] = values[i]; });
      finish(1, copy);
    }
    if (args.y[0].data) finish(0, values);
  };

  walk(plan, place, share, fetch, prepare, work);
  team.close();
}

auto kernel_for(const Plan& plan) {
  if (plan.variant.pack == 8) return plan.variant.lean ? forward<8, true> : forward<8, false>;
  return plan.variant.lean ? forward<4, true> : forward<4, false>;
}

}  // namespace

int resident_clusters(const ForwardArgs&, const Launch& how) {
  return configure(how).resident_clusters(kernel_for(how.plan), how.shared_limit);
}

cudaError_t launch(ForwardArgs args, const Launch& how) {
  const auto kernel = kernel_for(how.plan);
  if (!how.plan.streamed() || !measures(args)) return launch_once(kernel, args, how);

  ForwardArgs apply = args;
  apply.sum.data = nullptr;
  int input_bytes = 0;
  for (const Array& input : {args.branches[0], args.branches[1], args.residual}) {
    input_bytes += input.data ? size_of(input.dtype) : 0;
  }
  if (args.sum.data && size_of(args.sum.dtype) <= input_bytes) {
    // The sum is there by now, and it fits into the slots of what it was made from.
    apply.branches[0] = {args.sum.data, args.sum.dtype, args.branches[0].slot};
    apply.joins = false;
  }
  return launch_streamed(kernel, args, apply, /*are_moments=*/true, how);
}

}  // namespace jax_norm::row_norm
