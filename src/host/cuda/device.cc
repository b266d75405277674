#include "host/cuda/device.h"

#include <cuda_runtime_api.h>

#include <mutex>

namespace jax_norm {
namespace {

std::mutex pretence_mutex;
std::optional<Device> pretence;

}  // namespace

Device device_to_plan_for(const Device& real) {
  std::lock_guard lock(pretence_mutex);
  Device device = pretence.value_or(real);
  device.has_clusters &= real.has_clusters;
  device.has_cooperative_launch &= real.has_cooperative_launch;
  return device;
}

void pretend_device(std::optional<Device> device) {
  std::lock_guard lock(pretence_mutex);
  pretence = device;
}

std::optional<Properties> properties_of(int ordinal) {
  bool has_failed = false;
  const auto get = [&](cudaDeviceAttr attribute) {
    int value = 0;
    has_failed |= cudaDeviceGetAttribute(&value, attribute, ordinal) != cudaSuccess;
    return value;
  };
  // Clock rates are in kHz. DRAM transfers twice a cycle, and a multiprocessor issues to four
  // warps.
  const Properties properties = {
      get(cudaDevAttrMultiProcessorCount),
      get(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      get(cudaDevAttrL2CacheSize),
      get(cudaDevAttrMemoryClockRate) * 2e-3 * get(cudaDevAttrGlobalMemoryBusWidth) / 8,
      get(cudaDevAttrClockRate) * 1e-3 * get(cudaDevAttrMultiProcessorCount) * 4 * 32,
      get(cudaDevAttrSingleToDoublePrecisionPerfRatio)};
  return has_failed ? std::nullopt : std::optional(properties);
}

int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

std::optional<std::string> runtime_error() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess) return std::nullopt;
  return cudaGetErrorString(error);
}

}  // namespace jax_norm
