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

  // A call with moved arrays lists the elements of each part, and 0 for its other buffers.
  const std::optional<Sizes> part_sizes = call.optional_attribute<Sizes>("part_sizes");
  const Sizes whole = part_sizes ? call.attribute<Sizes>("shape") : buffers[0].dimensions();
  if (part_sizes && part_sizes->size() != buffers.size()) {
    call.require(false, "part_sizes", "must have an entry for each buffer");
    return {};
  }

  std::vector<Described> described;
  size_t first_part = 0;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const ffi::AnyBuffer& buffer = buffers[i];
    const int64_t elements = buffer.element_count(), part_size = part_sizes ? (*part_sizes)[i] : 0;
    const Sizes shape = part_size ? whole : buffer.dimensions();
    if (shape.size() != whole.size() || buffer.size_bytes() != size_t(elements * bytes[i]) ||
        (part_size && part_size != elements)) {
      reject_buffer(call, i);
      return {};
    }
    const bool is_aligned = reinterpret_cast<uintptr_t>(buffer.untyped_data()) % 16 == 0;
    const bool is_part = roles[i] == kPart, is_rest = roles[i] == kRest;
    if (is_rest) call.allow_overlap(buffer.untyped_data());  // It is a result's own memory.
    described.push_back(
        {buffer, shape, is_part || is_rest ? kUnused : roles[i], bytes[i], is_aligned});
    if (!is_part) first_part = i;
    described[first_part].is_aligned &= is_aligned;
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

int real_words(Call& call) { return call.flag("is_double") ? 2 : 1; }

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
