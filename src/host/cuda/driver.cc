#include "host/cuda/driver.h"

#include <dlfcn.h>

namespace jax_norm {

// Linking against the driver would keep the extension from loading on a machine without one.
const Driver& driver() {
  static const Driver functions = [] {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name) reinterpret_cast<decltype(&name)>(dlsym(library, #name))
    return Driver{FIND(cuModuleLoadData),
                  FIND(cuModuleGetFunction),
                  FIND(cuFuncGetAttribute),
                  FIND(cuFuncSetAttribute),
                  FIND(cuOccupancyMaxActiveBlocksPerMultiprocessor),
                  FIND(cuOccupancyMaxActiveClusters),
                  FIND(cuLaunchKernelEx)};
#undef FIND
  }();
  return functions;
}

}  // namespace jax_norm
