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

}  // namespace jax_norm
