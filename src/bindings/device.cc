#include "bindings/device.h"

#include <mutex>

namespace jax_norm {
namespace {

std::mutex pretence_mutex;
std::optional<Device> pretence;

}  // namespace

cudaError_t query_device(Device& device) {
  if (std::lock_guard lock(pretence_mutex); pretence) {
    device = *pretence;
    return cudaSuccess;
  }
  int ordinal = 0;
  cudaError_t error = cudaGetDevice(&ordinal);
  const auto read = [&](cudaDeviceAttr attribute) {
    int value = 0;
    if (error == cudaSuccess) error = cudaDeviceGetAttribute(&value, attribute, ordinal);
    return value;
  };
  device = {.multiprocessors = read(cudaDevAttrMultiProcessorCount),
            .shared_bytes = read(cudaDevAttrMaxSharedMemoryPerBlockOptin),
            .l2_bytes = read(cudaDevAttrL2CacheSize),
            .has_clusters = read(cudaDevAttrClusterLaunch) != 0};
  return error;
}

void pretend_device(std::optional<Device> device) {
  std::lock_guard lock(pretence_mutex);
  pretence = device;
}

std::optional<std::string> runtime_error() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess) return std::nullopt;
  return cudaGetErrorString(error);
}

}  // namespace jax_norm
