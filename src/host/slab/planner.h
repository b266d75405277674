// Chooses a plan from a problem's sizes and a device's properties. No CUDA call is made here.
#pragma once

#include <optional>
#include <vector>

#include "host/slab/layout.h"

namespace jax_norm::slab {

// The plan with the lowest estimated time. Equal arguments give equal plans. There is no plan only
// if the problem has more slabs than a grid has blocks, or if it is fused and has copies in more
// slabs than the device has multiprocessors.
std::optional<Plan> make_plan(const Problem& problem, const Device& device, Mode mode);

// In microseconds.
double estimate(const Problem& problem, const Device& device, const Plan& plan);

// How many slabs a block's place on the chip serves, one after another.
int64_t count_waves(const Device& device, const Plan& plan);

// The lanes, warps and bands that make_plan considers.
std::vector<Choice> block_shapes(const Problem& problem);

}  // namespace jax_norm::slab
