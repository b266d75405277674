// The XLA FFI handlers, by custom call target.
#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <utility>
#include <vector>

#include "host/cuda/kernel_set.h"
#include "host/ffi/call.h"
#include "host/ffi/planning.h"

namespace jax_norm {

struct Handlers {
  XLA_FFI_Handler* initialize;  // Serves every target.
  std::vector<std::pair<std::string, XLA_FFI_Handler*>> execute;
};

Handlers batch_norm_handlers();
Handlers row_norm_handlers();

// A call may ask for one of these with its `handler` attribute, in the place of its target's own.
// That keeps the set of targets fixed, which users list for jax.export.
struct Handler {
  ffi::Error (*initialize)(Call&);
  ffi::Error (*execute)(Call&, cudaStream_t);
};

Handler row_forward_handler();
Handler row_backward_handler();
Handler row_region_handler();
Handler slab_region_handler();

// The handler that the call asks for, or null. An unknown name is a failed check of the call.
const Handler* named_handler(Call& call);

// Makes a handler of `kBody` for XLA's `initialize` stage, which comes before each run of a
// program.
template <ffi::Error (*kBody)(Call&)>
XLA_FFI_Error* initializer(XLA_FFI_CallFrame* frame) {
  const auto run = [](ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes) {
    Call call(operands, results, attributes);
    const Handler* named = named_handler(call);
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

// Loads a whole set, because the choice of kernel depends on addresses that are only known later.
template <KernelSet& (*kSet)()>
ffi::Error load_set(Call&) {
  Device device;
  return from_cuda(kSet().load(device));
}

// Makes an FFI handler of `kBody`. Bodies only enqueue kernels, so CUDA graphs can record them.
template <ffi::Error (*kBody)(Call&, cudaStream_t)>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  const auto run = [](cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes) {
    Call call(operands, results, attributes);
    call.divert_results();
    const Handler* named = named_handler(call);
    const ffi::Error error = named ? named->execute(call, stream) : kBody(call, stream);
    return error.failure() ? error : from_cuda(call.deliver_results(stream));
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

}  // namespace jax_norm
