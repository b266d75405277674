#include "host/region/buffers.h"

#include <algorithm>
#include <numeric>

namespace jax_norm::region {

std::vector<Described> described_buffers(Call& call) {
  const std::vector<ffi::AnyBuffer> buffers = call.all_buffers();
  const Sizes roles = call.attribute<Sizes>("roles"),
              bytes = call.attribute<Sizes>("element_bytes");
  const bool has_all = !buffers.empty() && buffers.size() <= kMaxBuffers &&
                       roles.size() == buffers.size() && bytes.size() == buffers.size();
  call.require(has_all, "roles", "must have an entry for each buffer");
  if (!has_all) return {};

  std::vector<Described> described;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const ffi::AnyBuffer& buffer = buffers[i];
    if (buffer.dimensions().size() != buffers[0].dimensions().size() ||
        buffer.size_bytes() != buffer.element_count() * bytes[i]) {
      reject_buffer(call, i);
      return {};
    }
    described.push_back({buffer, roles[i], bytes[i]});
  }
  return described;
}

void reject_buffer(Call& call, size_t number) {
  call.require(false, "buffer " + std::to_string(number), "does not fit its role");
}

int bounded(Call& call, std::string_view name, int64_t least, int64_t most) {
  const int32_t value = call.attribute<int32_t>(name);
  call.require(least <= value && value <= most, name, "is out of range");
  return std::max(least, std::min<int64_t>(value, most));
}

int64_t product(Sizes sizes, size_t start, size_t end) {
  return std::accumulate(sizes.begin() + start, sizes.begin() + end, int64_t{1}, std::multiplies());
}

std::optional<RowIndex> row_index(Sizes own, Sizes x, int axes) {
  int64_t repeat[2] = {1, 1}, period[2] = {1, 1}, rows_behind = 1;
  int run = 2;
  for (int axis = axes - 1; axis >= 0; rows_behind *= x[axis--]) {
    if (own[axis] == 1) continue;
    if (own[axis] != x[axis]) return std::nullopt;
    if (run == 2 || repeat[run] * period[run] != rows_behind) {
      if (--run < 0) return std::nullopt;
      repeat[run] = rows_behind;
    }
    period[run] *= own[axis];
  }
  if (rows_behind > kMaxRows) return std::nullopt;
  return RowIndex{{Divisor::of(repeat[0]), Divisor::of(repeat[1])},
                  {Divisor::of(period[0]), Divisor::of(period[1])}};
}

}  // namespace jax_norm::region
