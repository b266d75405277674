// What the handlers of generated kernels share: the roles of their buffers, and how those
// broadcast.
#pragma once

#include <optional>
#include <vector>

#include "device/region/args.h"
#include "host/ffi/call.h"
#include "host/region/role.h"

namespace jax_norm::region {

using Sizes = ffi::Span<const int64_t>;

constexpr int64_t kMaxRows = 1 << 30;  // RowIndex needs room above a row's index in 31 bits.

// A moved array's buffer describes the whole array, which has x's shape. Its further parts are
// buffers too, and count as unused.
struct Described {
  ffi::AnyBuffer memory;
  Sizes shape;
  int64_t role;
  int64_t element_bytes;
  bool is_aligned;  // So are its further parts.
};

// The call's buffers, which then have x's rank and the elements that the kernel was compiled for.
// The first has x's shape. If a check fails there are none.
std::vector<Described> described_buffers(Call& call);

void reject_buffer(Call& call, size_t number);

// An attribute that must lie in that range.
int bounded(Call& call, std::string_view name, int64_t least, int64_t most);

// The 32-bit words in the type that the kernel computes in.
int real_words(Call& call);

int64_t product(Sizes sizes, size_t start, size_t end);

// Nothing, if the first `axes` of the array do not broadcast to x's in a way that RowIndex can
// follow.
std::optional<RowIndex> row_index(Sizes own, Sizes x, int axes);

}  // namespace jax_norm::region
