// The XLA FFI handlers, by name.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <string>

#include "host/cuda/kernel_set.h"
#include "host/ffi/call.h"
#include "host/ffi/planning.h"
#include "host/saved_programs/old_calls.h"

namespace jax_norm {

struct Handler {
  ffi::Error (*initialize)(Call&);  // Comes before each run of a program.
  ffi::Error (*execute)(Call&, cudaStream_t);
  // The same two stages, as XLA calls them.
  XLA_FFI_Handler* xla_initialize;
  XLA_FFI_Handler* xla_execute;
};

using Handlers = std::map<std::string, Handler, std::less<>>;

Handlers batch_norm_handlers();
Handlers row_norm_handlers();
Handlers row_region_handlers();
Handlers slab_region_handlers();

// All of the above. Each is registered as the custom call target of its name.
const Handlers& all_handlers();

template <ffi::Error (*kBody)(Call&)>
XLA_FFI_Error* xla_initialize(XLA_FFI_CallFrame* frame) {
  const auto run = [](ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes) {
    Call call(operands, results, attributes);
    const Handler* named = saved_programs::named_handler(call);
    return named ? named->initialize(call) : kBody(call);
  };
  static const auto* bound = ffi::Ffi::BindInitialize()
                                 .RemainingArgs()
                                 .RemainingRets()
                                 .Attrs()
                                 .To(run, {ffi::Traits::kCmdBufferCompatible})
                                 .release();
  return bound->Call(frame);
}

// Bodies only enqueue kernels, so CUDA graphs can record them. When a call's addresses change, as
// a slice's do in a loop, XLA records it again and updates the graph in place. That fails unless
// the launches have the same number and kind as before, so those must never depend on addresses.
template <ffi::Error (*kBody)(Call&, cudaStream_t)>
XLA_FFI_Error* xla_execute(XLA_FFI_CallFrame* frame) {
  const auto run = [](cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes) {
    Call call(operands, results, attributes);
    const saved_programs::Diversion diversion(call);
    const Handler* named = saved_programs::named_handler(call);
    const ffi::Error error = named ? named->execute(call, stream) : kBody(call, stream);
    return error.failure() ? error : from_cuda(diversion.deliver(stream));
  };
  static const auto* bound = ffi::Ffi::Bind()
                                 .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                 .RemainingArgs()
                                 .RemainingRets()
                                 .Attrs()
                                 .To(run, {ffi::Traits::kCmdBufferCompatible})
                                 .release();
  return bound->Call(frame);
}

template <ffi::Error (*kInitialize)(Call&), ffi::Error (*kExecute)(Call&, cudaStream_t)>
constexpr Handler kHandler = {kInitialize, kExecute, xla_initialize<kInitialize>,
                              xla_execute<kExecute>};

// Loads a whole set, because the choice of kernel depends on addresses that are only known later.
template <KernelSet& (*kSet)()>
ffi::Error load_set(Call&) {
  Device device;
  return from_cuda(kSet().load(device));
}

}  // namespace jax_norm
