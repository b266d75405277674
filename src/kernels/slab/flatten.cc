#include "kernels/slab/flatten.h"

#include <climits>
#include <numeric>

namespace jax_norm::slab {
namespace {

// Below this, two more launches cost more than moving one element at a time does.
constexpr int64_t kMinElements = 1'500'000;

// With fewer flat rows, the copies' statistics are too large a part of the traffic.
constexpr int64_t kMinRows = 16;

}  // namespace

std::optional<Flattening> flatten(const Shape& shape, int group) {
  const int64_t minor = shape.inner > 1 ? shape.inner : shape.channels;
  const int64_t row = shape.channels * shape.inner;
  // The copies of a group must be adjacent, as its channels are.
  if (minor % 4 == 0 || (group > 1 && shape.inner > 1)) return std::nullopt;
  if (shape.samples * shape.outer * row < kMinElements) return std::nullopt;
  for (const int64_t pack : {8, 4}) {
    const int64_t rows = pack / std::gcd(row, pack);
    if (shape.outer % rows != 0 || shape.outer / rows < kMinRows) continue;
    if (shape.samples * rows * row > INT_MAX) continue;
    return Flattening{static_cast<int>(rows * shape.inner),
                      {shape.samples, shape.outer / rows, rows * row, 1},
                      Divisor::of(shape.channels),
                      Divisor::of(shape.inner)};
  }
  return std::nullopt;
}

}  // namespace jax_norm::slab
