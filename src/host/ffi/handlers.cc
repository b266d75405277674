#include "host/ffi/handlers.h"

namespace jax_norm {

const Handlers& all_handlers() {
  static const Handlers all = [] {
    Handlers merged = batch_norm_handlers();
    merged.merge(row_norm_handlers());
    merged.merge(row_region_handlers());
    merged.merge(slab_region_handlers());
    return merged;
  }();
  return all;
}

const Handler* named_handler(Call& call) {
  const auto name = call.optional_attribute<std::string_view>("handler");
  if (!name) return nullptr;
  const Handlers& handlers = all_handlers();
  const auto found = handlers.find(*name);
  call.require(found != handlers.end(), "handler", "is unknown to this version");
  return found == handlers.end() ? nullptr : &found->second;
}

}  // namespace jax_norm
