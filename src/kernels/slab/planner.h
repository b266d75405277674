// Chooses a plan from a problem's sizes and a device's properties. No CUDA call is made here.
#pragma once

#include <optional>

#include <vector>

#include "kernels/slab/plan.h"

namespace jax_norm::slab {

// 8, 4 or 1: the most that sizes and addresses allow, up to 16 bytes of the widest array.
int choose_pack(const Shape& shape, int widest_element_bytes, bool aligned);

// The plan with the lowest estimated time. Equal arguments give equal plans. There is none only if
// the problem has more slabs than a grid has blocks.
std::optional<Plan> make_plan(const Problem& problem, const Device& device, Stage stage);

// The lanes, warps and bands that make_plan considers.
std::vector<Choice> block_shapes(const Problem& problem);

}  // namespace jax_norm::slab
