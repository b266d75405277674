#include "host/saved_programs/old_calls.h"

#include "host/ffi/handlers.h"

namespace jax_norm::saved_programs {
namespace {

// 0.2.0 left spare room for each result up to this size.
constexpr size_t kMostDivertedBytes = 256 << 10;

}  // namespace

const Handler* named_handler(Call& call) {
  const auto name = call.optional_attribute<std::string_view>("handler");
  if (!name) return nullptr;
  const Handlers& handlers = all_handlers();
  const auto found = handlers.find(*name);
  call.require(found != handlers.end(), "handler", "is unknown to this version");
  return found == handlers.end() ? nullptr : &found->second;
}

int64_t samples_sharing_parameters(Call& call, int64_t samples) {
  const int64_t shared = call.optional_attribute<int64_t>("shared").value_or(1);
  const bool divides = shared > 0 && samples % shared == 0;
  call.require(divides, "shared", "must divide the samples");
  return divides ? shared : 1;
}

Diversion::Diversion(Call& call) {
  const int64_t spare_bytes = call.optional_attribute<int64_t>("spare_bytes").value_or(0);
  if (spare_bytes <= 0) return;
  call.reserve_end_of_workspace(spare_bytes);
  const auto workspace = call.find_result("workspace");
  if (!workspace || spare_bytes > static_cast<int64_t>(workspace->size_bytes())) return;
  char* const end = static_cast<char*>(workspace->untyped_data()) + workspace->size_bytes();
  char* next = end - spare_bytes;

  for (size_t index = 0; index < call.count_results(); ++index) {
    const auto result = call.result_at(index);
    if (!result || result->untyped_data() == workspace->untyped_data()) continue;
    const size_t bytes = result->size_bytes();
    if (bytes > kMostDivertedBytes || static_cast<ptrdiff_t>(bytes) > end - next) continue;
    const auto sizes = result->dimensions();
    const XLA_FFI_Buffer from = {.struct_size = XLA_FFI_Buffer_STRUCT_SIZE,
                                 .dtype = static_cast<XLA_FFI_DataType>(result->element_type()),
                                 .data = next,
                                 .rank = static_cast<int64_t>(sizes.size()),
                                 .dims = const_cast<int64_t*>(sizes.begin())};
    copies_[index] = {from, result->untyped_data(), bytes};
    call.replace_result(index, &copies_[index].from);
    next += (bytes + 15) / 16 * 16;
  }
}

cudaError_t Diversion::deliver(cudaStream_t stream) const {
  for (const auto& [index, copy] : copies_) {
    const cudaError_t error =
        cudaMemcpyAsync(copy.to, copy.from.data, copy.bytes, cudaMemcpyDeviceToDevice, stream);
    if (error) return error;
  }
  return cudaSuccess;
}

}  // namespace jax_norm::saved_programs
