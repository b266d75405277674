#include "host/bind_planners.h"

#include <nanobind/stl/optional.h>

#include "host/row/planner.h"
#include "host/slab/planner.h"
#include "host/slab/vectorization.h"

namespace jax_norm {

namespace nb = nanobind;
using namespace nb::literals;

void bind_slab_planner(nb::module_ module) {
  using namespace slab;
  nb::enum_<Mode>(module, "Mode")
      .value("FUSED", Mode::kFused)
      .value("REDUCE", Mode::kReduce)
      .value("APPLY", Mode::kApply);
  nb::class_<Shape>(module, "Shape")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t>(), "samples"_a, "outer"_a, "channels"_a,
           "inner"_a);
  nb::class_<Problem>(module, "Problem")
      .def(nb::init<Shape, int, int, int, int, int, bool, int, int, bool>(), "shape"_a,
           "vector_size"_a, "element_bytes"_a, "kept_bytes"_a, "late_bytes"_a, "written_bytes"_a,
           "has_flat_mask"_a, "group"_a = 1, "copies"_a = 1, "counts_values"_a = false)
      .def_rw("real_words", &Problem::real_words);
  nb::class_<Plan>(module, "Plan")
      .def_ro("lanes", &Plan::lanes)
      .def_ro("warps", &Plan::warps)
      .def_ro("bands", &Plan::bands)
      .def_ro("short_lived", &Plan::short_lived)
      .def_ro("blocks_per_slab", &Plan::blocks_per_slab)
      .def_ro("slabs_per_round", &Plan::slabs_per_round)
      .def_ro("rounds", &Plan::rounds)
      .def_ro("slab_channels", &Plan::slab_channels)
      .def_ro("tiles", &Plan::tiles)
      .def_ro("pinned", &Plan::pinned)
      .def_ro("shared_bytes", &Plan::shared_bytes)
      .def_prop_ro("blocks", &Plan::blocks)
      .def_prop_ro("cooperative", &Plan::cooperative);
  nb::class_<Vectorization>(module, "Vectorization")
      .def_ro("vector_size", &Vectorization::vector_size)
      .def_ro("copies", &Vectorization::copies)
      .def_ro("shape", &Vectorization::shape);
  module.def("choose_vectorization", &choose_vectorization, "shape"_a, "widest_element_bytes"_a,
             "aligned"_a);
  module.def("make_plan", &make_plan);
  module.def("estimate", &estimate);
  module.def("count_waves", &count_waves);
}

void bind_row_planner(nb::module_ module) {
  using namespace row;
  nb::class_<Shape>(module, "Shape")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t>(), "samples"_a, "rows"_a, "heads"_a,
           "width"_a);
  nb::class_<Variant>(module, "Variant").def(nb::init<int, bool>(), "vector_size"_a, "ragged"_a);
  nb::class_<Problem>(module, "Problem")
      .def(nb::init<Shape, Variant, int, int, int, int, int, int, int, int>(), "shape"_a,
           "variant"_a, "buffer_units"_a, "row_bytes"_a, "tables"_a, "sums"_a, "shared_sums"_a,
           "resident_threads"_a, "best_block_threads"_a, "start_rows"_a);
  nb::class_<Plan>(module, "Plan")
      .def_ro("lanes", &Plan::lanes)
      .def_ro("segments", &Plan::segments)
      .def_ro("rows_per_block", &Plan::rows_per_block)
      .def_ro("parts", &Plan::parts)
      .def_ro("clustered", &Plan::clustered)
      .def_ro("chunks", &Plan::chunks)
      .def_ro("row_sets", &Plan::row_sets)
      .def_ro("iterations", &Plan::iterations)
      .def_ro("shared_bytes", &Plan::shared_bytes)
      .def_prop_ro("threads", &Plan::threads)
      .def_prop_ro("blocks", &Plan::blocks);
  // This assumes that any multiprocessors can form a cluster.
  module.def("make_plan", [](const Problem& problem, const Device& device) {
    return make_plan(problem, device, [&](const Plan& plan) {
      return resident_blocks(problem, device, plan) * device.multiprocessors / plan.parts;
    });
  });
  module.def("always_merges_columns", &always_merges_columns);
  module.def(
      "workspace_bytes",
      [](const Shape& shape, int sums, int reductions, int real_words) {
        return lay_out_workspace(shape, sums, reductions, real_words).bytes;
      },
      "shape"_a, "sums"_a, "reductions"_a = 1, "real_words"_a = 1);
}

}  // namespace jax_norm
