// How a generated kernel moves each of its buffers.
#pragma once

namespace jax_norm::region {

// These values appear in exported programs. jax_norm/_backends/codegen/buffers.py explains them.
enum Role {
  kUnused,
  kInput,
  kTable,
  kPosition,
  kWord,
  kOutput,
  kWordOutput,
  kSum,
  kRepeated,
  kBits,
  kBitsOutput,
  kPart,
  kRest,
  kPooled,
  kPooledOutput,
};

}  // namespace jax_norm::region
