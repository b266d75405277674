// Checked access to one custom call's buffers and attributes.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "device/parts/types.h"
#include "xla/ffi/api/ffi.h"

namespace jax_norm {

namespace ffi = xla::ffi;

enum class Need { kRequired, kOptional, kForbidden };

inline Need only_if(bool condition, Need need) { return condition ? need : Need::kForbidden; }

// Buffers go by name: the attributes `operands` and `results` list them, separated by spaces.
//
// The first failed check is kept and later requests return nulls, so a handler reads everything
// that it needs, and looks at finish() once before it uses any of it.
class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes);

  // The product of x's leading axes, and its last three. All 1 if x does not have that `form`.
  std::array<int64_t, 4> shape_of_x(std::string_view form);

  void* buffer(std::string_view name, Need need, bool is_result, ffi::DataType dtype,
               int64_t elements);

  // A buffer of any of the three float dtypes.
  std::pair<void*, DType> floats(std::string_view name, Need need, bool is_result,
                                 int64_t elements);
  // An operand's number of elements, or 0 if the call does not have it.
  int64_t elements_of(std::string_view name);

  // All buffers but the workspace, operands first, for a handler that does not go by their names.
  std::vector<ffi::AnyBuffer> all_buffers();

  void* workspace(int64_t bytes);

  template <class T>
  T attribute(std::string_view name) {
    auto value = attributes_.get<T>(name);
    require(value.has_value(), name, "is missing, or has the wrong type");
    return value.has_value() ? *value : T{};
  }
  template <class T>
  std::optional<T> optional_attribute(std::string_view name) {
    return attributes_.contains(name) ? std::optional(attribute<T>(name)) : std::nullopt;
  }
  bool flag(std::string_view name) { return optional_attribute<bool>(name).value_or(false); }
  Activation activation();
  DType dtype_attribute(std::string_view name);
  float epsilon();

  void require(bool condition, std::string_view name, std::string_view complaint);

  // Unchecked access to the results, for src/host/saved_programs/.
  size_t count_results() const { return results_.size(); }
  std::optional<ffi::AnyBuffer> result_at(size_t index);
  std::optional<ffi::AnyBuffer> find_result(std::string_view name);
  void replace_result(size_t index, const XLA_FFI_Buffer* buffer) { replaced_[index] = buffer; }
  void reserve_end_of_workspace(int64_t bytes) { reserved_bytes_ = bytes; }

  // Lets that result overlap the operands, as one may that a launch writes which reads none.
  void allow_overlap(const void* result) { may_overlap_.push_back(result); }

  // The first failed check, or success.
  ffi::Error error() const;

  // Like error(), but also fails if the call has a buffer that nothing asked for, or a result that
  // overlaps an operand.
  ffi::Error finish();

 private:
  std::optional<ffi::AnyBuffer> find_operand(std::string_view name);
  void check_overlaps();
  DType dtype_of(std::string_view name, const ffi::AnyBuffer& buffer);
  void* check(std::string_view name, const std::optional<ffi::AnyBuffer>& buffer, Need need,
              ffi::DataType dtype, int64_t elements);

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  std::string error_;
  std::string_view operand_names_, result_names_;
  uint64_t operands_seen_ = 0, results_seen_ = 0;
  std::vector<const void*> may_overlap_;
  std::map<size_t, const XLA_FFI_Buffer*> replaced_;
  int64_t reserved_bytes_ = 0;
};

ffi::DataType to_ffi(DType dtype);

}  // namespace jax_norm
