// Division by a number that the host knows, in three instructions instead of some twenty.
#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#define JAX_NORM_ANYWHERE __host__ __device__
#else
#define JAX_NORM_ANYWHERE
#endif

namespace jax_norm {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// For divisors and dividends below 2^31, after Granlund and Montgomery.
struct Divisor {
  uint32_t value, multiplier, shift;

  static Divisor of(uint32_t value) {
    const uint32_t shift = std::bit_width(value - 1);
    const uint64_t excess = (uint64_t{1} << shift) - value;
    return {value, static_cast<uint32_t>((excess << 32) / value + 1), shift};
  }

#ifdef __CUDACC__
  __device__ int quotient(uint32_t n) const { return (__umulhi(n, multiplier) + n) >> shift; }
  __device__ int remainder(uint32_t n) const { return n - quotient(n) * value; }
#endif
};

}  // namespace jax_norm
