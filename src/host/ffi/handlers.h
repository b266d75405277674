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
Handlers row_region_handlers();
Handlers slab_region_handlers();

// Makes a handler of `kBody` for XLA's `initialize` stage, which comes before each run of a
// program.
template <ffi::Error (*kBody)(Call&)>
XLA_FFI_Error* initializer(XLA_FFI_CallFrame* frame) {
  const auto run = [](ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes) {
    Call call(operands, results, attributes);
    return kBody(call);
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
    const ffi::Error error = kBody(call, stream);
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
