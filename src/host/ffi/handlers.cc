#include "host/ffi/handlers.h"

namespace jax_norm {

const Handler* named_handler(Call& call) {
  static const std::map<std::string_view, Handler> handlers = {
      {"jax_norm_row_forward", row_forward_handler()},
      {"jax_norm_row_backward", row_backward_handler()},
      {"jax_norm_row_region", row_region_handler()},
      {"jax_norm_slab_region", slab_region_handler()}};
  const auto name = call.optional_attribute<std::string_view>("handler");
  if (!name) return nullptr;
  const auto found = handlers.find(*name);
  call.require(found != handlers.end(), "handler", "is unknown to this version");
  return found == handlers.end() ? nullptr : &found->second;
}

}  // namespace jax_norm
