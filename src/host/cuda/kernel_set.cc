#include "host/cuda/kernel_set.h"

namespace jax_norm {
namespace {

cudaError_t query_chip(int ordinal, Device& device) {
  cudaError_t error = cudaSuccess;
  const auto read = [&](cudaDeviceAttr attribute) {
    int value = 0;
    if (error == cudaSuccess) error = cudaDeviceGetAttribute(&value, attribute, ordinal);
    return value;
  };
  device = {.multiprocessors = read(cudaDevAttrMultiProcessorCount),
            .shared_bytes = read(cudaDevAttrMaxSharedMemoryPerBlockOptin),
            .l2_bytes = read(cudaDevAttrL2CacheSize),
            .has_clusters = read(cudaDevAttrClusterLaunch) != 0,
            .has_cooperative_launch = read(cudaDevAttrCooperativeLaunch) != 0};
#if CUDART_VERSION >= 12030
  // Under MPS, CUDA forbids a cooperative launch in a conditional graph node, which is how XLA may
  // record a `lax.cond`. A handler cannot tell whether it is in one. Earlier drivers have neither
  // such nodes nor this attribute.
  if (driver_version() >= 12030 && read(cudaDevAttrMpsEnabled))
    device.has_cooperative_launch = false;
#endif
  return error;
}

// Loads a kernel, lets it use all shared memory, and notes in `device` what it cannot do.
cudaError_t prepare(Kernel kernel, Device& device) {
  CUfunction function;
  if (const cudaError_t error = kernel.find(function)) return error;
  int static_bytes = 0, ptx_version = 0;
  CUresult result =
      driver().get_attribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
  if (!result)
    result = driver().get_attribute(&ptx_version, CU_FUNC_ATTRIBUTE_PTX_VERSION, function);
  if (!result) {
    result = driver().set_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    device.shared_bytes - static_bytes);
  }
  // A chip with clusters also runs PTX for older chips, from which the cluster code is left out.
  if (ptx_version < 90) device.has_clusters = false;
  return as_runtime_error(result);
}

}  // namespace

cudaError_t KernelSet::load(Device& device) {
  int ordinal = 0;
  if (const cudaError_t error = cudaGetDevice(&ordinal)) return error;
  OnGpu& gpu = on_gpu(ordinal);
  std::lock_guard lock(gpu.mutex);
  if (gpu.device) {
    device = *gpu.device;
    return cudaSuccess;
  }

  // The driver's functions need the GPU's context to be current, which this ensures.
  if (const cudaError_t error = cudaSetDevice(ordinal)) return error;
  if (const cudaError_t error = query_chip(ordinal, device)) return error;
  for (const Kernel kernel : kernels_) {
    if (const cudaError_t error = prepare(kernel, device)) return error;
  }
  gpu.device = device;
  return cudaSuccess;
}

std::optional<Device> KernelSet::loaded(int ordinal) {
  OnGpu& gpu = on_gpu(ordinal);
  std::lock_guard lock(gpu.mutex);
  return gpu.device;
}

KernelSet::OnGpu& KernelSet::on_gpu(int ordinal) {
  std::lock_guard lock(mutex_);
  return gpus_[ordinal];
}

KernelSet& slab::kernels() {
  static KernelSet set;
  return set;
}

KernelSet& row::kernels() {
  static KernelSet set;
  return set;
}

}  // namespace jax_norm
