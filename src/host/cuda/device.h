// What the planners need to know about a GPU.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>

namespace jax_norm {

constexpr int kReservedBytes = 1024;  // The shared memory that the driver takes for each block.

struct Device {
  int multiprocessors;
  int shared_bytes;  // The most shared memory that one block can have.
  int64_t l2_bytes;
  bool has_clusters = false;  // Both the chip and the code that runs on it support clusters.
  bool has_cooperative_launch = true;
  auto operator<=>(const Device&) const = default;
};

// The device to plan for: the real one, unless a test pretends otherwise.
Device device_to_plan_for(const Device& real);

// Lets tests reach the plans of large arrays, and of other GPUs, with small arrays.
void pretend_device(std::optional<Device> device);

// What the cost model knows of a GPU. jax_norm/_cost/profile.py has the same fields.
struct Properties {
  int multiprocessors;
  int shared_bytes;
  int l2_bytes;
  double bytes_per_microsecond;         // DRAM's peak.
  double instructions_per_microsecond;  // The most that all threads together can issue.
  int float64_slowdown;
};

// Nothing, if CUDA does not know that GPU. This creates no context.
std::optional<Properties> properties_of(int ordinal);

// The newest CUDA release that the driver supports, such as 12090 for 12.9, or 0 without a driver.
int driver_version();

// Why the CUDA runtime cannot start, or nothing if it can. This creates no context.
std::optional<std::string> runtime_error();

}  // namespace jax_norm
