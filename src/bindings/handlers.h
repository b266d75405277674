// The XLA FFI handlers, by custom call target.
#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <utility>
#include <vector>

#include "bindings/call.h"

namespace jax_norm {

using Handlers = std::vector<std::pair<std::string, XLA_FFI_Handler*>>;

Handlers batch_norm_handlers();
Handlers row_norm_handlers();

// Makes an FFI handler of `kBody`. Bodies only enqueue kernels, so CUDA graphs can record them.
template <ffi::Error (*kBody)(Call&, cudaStream_t)>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  const auto run = [](cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes) {
    Call call(operands, results, attributes);
    return kBody(call, stream);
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
