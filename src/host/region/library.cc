#include "host/region/library.h"

#include <map>
#include <mutex>

#include "device/region/args.h"
#include "host/ffi/planning.h"

namespace jax_norm::region {
namespace {

// One kernel on one GPU. It has a lock of its own, so that loading it holds up no other.
struct Entry {
  std::mutex mutex;
  std::optional<Loaded> loaded;
};

Entry& entry_for(std::string_view digest, int ordinal) {
  static std::mutex mutex;
  static std::map<std::pair<std::string, int>, Entry> entries;
  std::lock_guard lock(mutex);
  return entries[{std::string(digest), ordinal}];
}

// Machine code runs on the later chips of its own generation, except on Tegra's.
bool runs_on(int architecture, int ordinal) {
  int major = 0, minor = 0, is_tegra = 0;
  cudaDeviceGetAttribute(&is_tegra, cudaDevAttrIntegrated, ordinal);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, ordinal);
  const int chip = 10 * major + minor;
  return chip == architecture || (!is_tegra && major == architecture / 10 && chip > architecture);
}

cudaError_t load_code(const std::string& code, const std::string& symbol, int ordinal,
                      Loaded& loaded) {
  // The driver's functions need the GPU's context to be current, which this ensures.
  if (const cudaError_t error = cudaSetDevice(ordinal)) return error;
  CUmodule module;
  CUfunction function;
  CUresult result = driver().load_module(&module, code.c_str());
  if (!result) result = driver().find_function(&function, module, symbol.c_str());
  if (!result)
    result = driver().get_attribute(&loaded.registers, CU_FUNC_ATTRIBUTE_NUM_REGS, function);
  if (result) return as_runtime_error(result);
  KernelSet set;
  loaded.kernel = set.add({.loaded = function});
  return set.load(loaded.device);
}

}  // namespace

ffi::ErrorOr<Loaded> load(Call& call) {
  call.require(call.attribute<int32_t>("abi") == kAbiVersion, "abi",
               "is not this release's. Export the program again");
  const auto digest = call.attribute<std::string_view>("digest");
  int ordinal = 0;
  if (const cudaError_t error = cudaGetDevice(&ordinal)) return ffi::Unexpected(from_cuda(error));
  Entry& entry = entry_for(digest, ordinal);
  std::lock_guard lock(entry.mutex);
  if (entry.loaded && call.error().success()) return *entry.loaded;

  const bool has_cubin = runs_on(call.attribute<int32_t>("architecture"), ordinal);
  const auto code = call.optional_attribute<std::string_view>(has_cubin ? "cubin" : "ptx");
  const std::string symbol(call.attribute<std::string_view>("symbol"));
  call.require(code && !code->empty(), "this program's kernel",
               "was compiled for another kind of GPU. Compile or export the program again");
  if (call.error().failure()) return ffi::Unexpected(call.error());

  Loaded loaded;
  if (const cudaError_t error = load_code(std::string(*code), symbol, ordinal, loaded))
    return ffi::Unexpected(from_cuda(error));
  return *(entry.loaded = loaded);
}

ffi::Error load_generated(Call& call) {
  const ffi::ErrorOr<Loaded> loaded = load(call);
  return loaded ? ffi::Error::Success() : loaded.error();
}

}  // namespace jax_norm::region
