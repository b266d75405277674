// jax_norm._native: the handlers, what they were built for, and the planner for tests.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "device/region/args.h"
#include "host/bind_planners.h"
#include "host/cuda/device.h"
#include "host/ffi/handlers.h"
#include "host/slab/layout.h"

namespace jax_norm {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

nb::dict handlers() {
  nb::dict capsules;
  for (const auto& [name, handler] : all_handlers()) {
    nb::dict by_stage;
    by_stage["initialize"] = nb::capsule(reinterpret_cast<void*>(handler.xla_initialize));
    by_stage["execute"] = nb::capsule(reinterpret_cast<void*>(handler.xla_execute));
    capsules[name.c_str()] = by_stage;
  }
  return capsules;
}

void bind_device(nb::module_& module) {
  nb::class_<Device>(module, "Device")
      .def(nb::init<int, int, int64_t, bool, bool>(), "multiprocessors"_a, "shared_bytes"_a,
           "l2_bytes"_a, "has_clusters"_a = false, "has_cooperative_launch"_a = true)
      .def_ro("has_clusters", &Device::has_clusters);
  module.def("properties_of", [](int ordinal) {
    const std::optional<Properties> gpu = properties_of(ordinal);
    if (!gpu) return nb::object(nb::none());
    return nb::object(nb::make_tuple(gpu->multiprocessors, gpu->shared_bytes, gpu->l2_bytes,
                                     gpu->bytes_per_microsecond, gpu->instructions_per_microsecond,
                                     gpu->float64_slowdown));
  });
  module.def("loaded_slab_kernels", [](int ordinal) { return slab::kernels().loaded(ordinal); });
  module.def("loaded_row_kernels", [](int ordinal) { return row::kernels().loaded(ordinal); });
  module.def("pretend_device", &pretend_device, "device"_a.none());
}

}  // namespace
}  // namespace jax_norm

NB_MODULE(_native, module) {
  module.attr("JAXLIB_VERSION") = JAX_NORM_JAXLIB_VERSION;
  module.attr("ARCHITECTURES") = JAX_NORM_ARCHITECTURES;
  module.attr("REGION_ABI") = jax_norm::region::kAbiVersion;
  module.def("handlers", &jax_norm::handlers);
  module.attr("CUDA_VERSION") = CUDART_VERSION;
  module.def("driver_version", &jax_norm::driver_version);
  module.def("runtime_error", &jax_norm::runtime_error);
  module.def("slab_region_workspace_bytes", &jax_norm::region::slab_workspace_bytes);
  module.attr("SLAB_WORKSPACE_BYTES") = jax_norm::slab::kWorkspaceBytes;
  jax_norm::bind_device(module);
  jax_norm::bind_slab_planner(module.def_submodule("slab"));
  jax_norm::bind_row_planner(module.def_submodule("row"));
}
