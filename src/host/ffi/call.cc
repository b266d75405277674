#include "host/ffi/call.h"

#include <algorithm>
#include <bit>
#include <ranges>

namespace jax_norm {
namespace {

// Where `name` stands in a list, if that is among the first `limit` places. Marks it in `seen`.
std::optional<size_t> claim(std::string_view names, std::string_view name, size_t limit,
                            uint64_t& seen) {
  for (size_t index = 0; index < std::min<size_t>(limit, 64) && !names.empty(); ++index) {
    const size_t end = std::min(names.find(' '), names.size());
    if (names.substr(0, end) == name) {
      seen |= uint64_t{1} << index;
      return index;
    }
    names.remove_prefix(std::min(end + 1, names.size()));
  }
  return std::nullopt;
}

uintptr_t address_of(const ffi::AnyBuffer& buffer) {
  return reinterpret_cast<uintptr_t>(buffer.untyped_data());
}

bool overlap(const ffi::AnyBuffer& a, const ffi::AnyBuffer& b) {
  return std::max(address_of(a), address_of(b)) <
         std::min(address_of(a) + a.size_bytes(), address_of(b) + b.size_bytes());
}

}  // namespace

ffi::DataType to_ffi(DType dtype) {
  return dtype == DType::kF32 ? ffi::F32 : dtype == DType::kBF16 ? ffi::BF16 : ffi::F16;
}

Call::Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
    : operands_(operands), results_(results), attributes_(attributes) {
  operand_names_ = attribute<std::string_view>("operands");
  result_names_ = attribute<std::string_view>("results");
}

std::optional<ffi::AnyBuffer> Call::find_operand(std::string_view name) {
  const auto index = claim(operand_names_, name, operands_.size(), operands_seen_);
  if (!index) return std::nullopt;
  auto buffer = operands_.get<ffi::AnyBuffer>(*index);
  require(buffer.has_value(), name, "is not an array");
  return buffer.has_value() ? std::optional(*buffer) : std::nullopt;
}

std::optional<ffi::AnyBuffer> Call::find_result(std::string_view name) {
  const auto index = claim(result_names_, name, results_.size(), results_seen_);
  if (!index) return std::nullopt;
  const auto buffer = result_at(*index);
  require(buffer.has_value(), name, "is not an array");
  return buffer;
}

std::optional<ffi::AnyBuffer> Call::result_at(size_t index) {
  if (replaced_.contains(index)) return ffi::AnyBuffer(replaced_[index]);
  auto buffer = results_.get<ffi::AnyBuffer>(index);
  return buffer.has_value() ? std::optional(**buffer) : std::nullopt;
}

void* Call::check(std::string_view name, const std::optional<ffi::AnyBuffer>& buffer, Need need,
                  ffi::DataType dtype, int64_t elements) {
  if (!buffer) {
    require(need != Need::kRequired, name, "is missing");
    return nullptr;
  }
  require(need != Need::kForbidden, name, "has no use in this call");
  require(buffer->element_type() == dtype, name, "has the wrong dtype");
  if (static_cast<int64_t>(buffer->element_count()) != elements) {
    require(false, name,
            "has " + std::to_string(buffer->element_count()) + " elements, and needs " +
                std::to_string(elements));
  }
  return error_.empty() ? buffer->untyped_data() : nullptr;
}

std::array<int64_t, 4> Call::shape_of_x(std::string_view form) {
  const auto x = find_operand("x");
  if (!x || x->dimensions().size() < 3 || x->element_count() == 0) {
    require(false, "x", "must be " + std::string(form) + ", and not empty");
    return {1, 1, 1, 1};
  }
  const auto minor = x->dimensions().last(3);
  const int64_t elements = x->element_count();
  return {elements / (minor[0] * minor[1] * minor[2]), minor[0], minor[1], minor[2]};
}

void* Call::buffer(std::string_view name, Need need, bool is_result, ffi::DataType dtype,
                   int64_t elements) {
  return check(name, is_result ? find_result(name) : find_operand(name), need, dtype, elements);
}

std::pair<void*, DType> Call::floats(std::string_view name, Need need, bool is_result,
                                     int64_t elements) {
  const auto found = is_result ? find_result(name) : find_operand(name);
  const DType dtype = found ? dtype_of(name, *found) : DType::kF32;
  return {check(name, found, need, to_ffi(dtype), elements), dtype};
}

int64_t Call::elements_of(std::string_view name) {
  const auto found = find_operand(name);
  return found ? found->element_count() : 0;
}

std::vector<ffi::AnyBuffer> Call::all_buffers() {
  std::vector<ffi::AnyBuffer> buffers;
  for (const bool is_result : {false, true}) {
    for (const auto word : std::views::split(is_result ? result_names_ : operand_names_, ' ')) {
      const std::string_view name(&*word.begin(), std::ranges::distance(word));
      if (is_result && name == "workspace") continue;
      const auto buffer = is_result ? find_result(name) : find_operand(name);
      require(buffer.has_value(), name, "is missing");
      if (buffer) buffers.push_back(*buffer);
    }
  }
  return buffers;
}

void* Call::workspace(int64_t bytes) {
  const auto buffer = find_result("workspace");
  require(buffer && static_cast<int64_t>(buffer->size_bytes()) >= bytes + reserved_bytes_,
          "workspace", "is missing or too small");
  require(!buffer || address_of(*buffer) % 16 == 0, "workspace", "must be 16-byte aligned");
  return error_.empty() ? buffer->untyped_data() : nullptr;
}

Activation Call::activation() {
  const auto name = attribute<std::string_view>("activation");
  if (name == "relu") return Activation::kRelu;
  if (name == "silu") return Activation::kSilu;
  require(name == "none", "activation", "must be none, relu or silu");
  return Activation::kNone;
}

float Call::epsilon() {
  const float value = attribute<float>("epsilon");
  require(value >= 0, "epsilon", "must not be negative");
  return value;
}

DType Call::dtype_attribute(std::string_view name) {
  const auto value = attribute<std::string_view>(name);
  if (value == "bfloat16") return DType::kBF16;
  if (value == "float16") return DType::kF16;
  require(value == "float32", name, "must be float32, bfloat16 or float16");
  return DType::kF32;
}

DType Call::dtype_of(std::string_view name, const ffi::AnyBuffer& buffer) {
  if (buffer.element_type() == ffi::BF16) return DType::kBF16;
  if (buffer.element_type() == ffi::F16) return DType::kF16;
  require(buffer.element_type() == ffi::F32, name, "must be float32, bfloat16 or float16");
  return DType::kF32;
}

void Call::require(bool condition, std::string_view name, std::string_view complaint) {
  if (condition || !error_.empty()) return;
  error_.append("jax_norm: ").append(name).append(" ").append(complaint);
}

// XLA can place a result inside the array that an operand was cut from. Lowering prevents that, but
// the programs that 0.1.0 exported do not. Two overlaps are harmless: that of a result which is
// written last, and one where each element of x's size is read before its own place is written.
void Call::check_overlaps() {
  const size_t elements = elements_of("x");
  for (size_t i = 0; i < operands_.size() && error_.empty(); ++i) {
    const ffi::AnyBuffer operand = *operands_.get<ffi::AnyBuffer>(i);
    for (size_t j = 0; j < results_.size(); ++j) {
      const ffi::AnyBuffer result = *result_at(j);
      const bool is_in_place = address_of(operand) == address_of(result) &&
                               operand.size_bytes() == result.size_bytes() &&
                               operand.element_count() == elements &&
                               result.element_count() == elements;
      const bool may_overlap = std::ranges::count(may_overlap_, result.untyped_data()) > 0;
      require(is_in_place || may_overlap || !overlap(operand, result), "results",
              "must not overlap the operands. Export the program again with this release, or set "
              "XLA_FLAGS=--xla_gpu_enable_dynamic_slice_fusion=false");
    }
  }
}

ffi::Error Call::finish() {
  const auto count = [](uint64_t seen) { return static_cast<size_t>(std::popcount(seen)); };
  require(count(operands_seen_) == operands_.size(), "operands", "has an unknown entry");
  require(count(results_seen_) == results_.size(), "results", "has an unknown entry");
  check_overlaps();
  return error();
}

ffi::Error Call::error() const {
  return error_.empty() ? ffi::Error::Success() : ffi::Error::InvalidArgument(error_);
}

}  // namespace jax_norm
