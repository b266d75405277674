// What a block keeps for each of its columns: parameters, and the sums for their gradients.
#pragma once

#include "device/parts/elementwise.cuh"
#include "device/parts/reduce.cuh"
#include "device/row/row.cuh"

namespace jax_norm::row {

// Parameters as Reals in shared memory. The threads of the block's first row fill them for all.
template <Variant K>
class Tables {
 public:
  __device__ Tables(const Plan& plan, const Place& place, const Fragment<K>& fragment)
      : plan_(plan),
        place_(place),
        fragment_(fragment),
        start_((place.sample * plan.shape.heads + place.head) * plan.shape.width),
        first_(place.shared + kExchangeBytes + place.thread / 32 * kFloatUnits * kUnitStride +
               place.thread % 32 * kUnitBytes) {}

  // The same tables, for a parameter in which this block's values start at that element.
  __device__ Tables starting_at(int64_t start) const {
    Tables tables = *this;
    tables.start_ = start;
    return tables;
  }

  // Starts copying a parameter. The copies go through L1, because all blocks want the same few
  // lines, and would queue for them in L2.
  __device__ void fetch(const Array& parameter) const {
    if (!parameter.data || place_.row_in_block != 0 || is_ragged()) return;
    with_type(parameter.dtype, [&]<class T>(T) {
      const T* from = static_cast<const T*>(parameter.data) + start_ + fragment_.first;
      fragment_.template fetch<T>(table(parameter), from, fragment_.valid);
    });
  }

  // Once the copies have arrived, converts them to Reals and adds `offset`. A block barrier must
  // follow.
  template <class Rounding = Real>
  __device__ void convert(const Array& parameter, Real offset) const {
    if (!parameter.data || place_.row_in_block != 0) return;
    const bool is_final = (kIsDouble || parameter.dtype == DType::kF32) && kIsSame<Rounding, Real>;
    if (is_final && offset == 0.0f && !is_ragged()) return;
    Values values;
    with_type(parameter.dtype, [&]<class T>(T) {
      if (!is_ragged()) return read_units<T>(table(parameter), values);
      const T* from = static_cast<const T*>(parameter.data) + start_;
      each_element([&](int i) {
        values[i] = fragment_.valid >> i & 1 ? to_real(from[fragment_.column(i)]) : 0.0f;
      });
    });
    each_element([&](int i) { values[i] = rounded<Rounding>(values[i] + offset); });
    write_units(table(parameter), values);
  }

  // The parameter's values for four of the thread's elements, from element `first` on.
  __device__ float4 four(const Array& parameter, int first, float if_absent) const {
    if (!parameter.data) return {if_absent, if_absent, if_absent, if_absent};
    return unit_at(table(parameter), first / 4);
  }

  __device__ void read(const Array& parameter, Values& values) const {
    read_units<Real>(table(parameter), values);
  }

  __device__ void multiply(const Array& parameter, Values& values) const {
    if (!parameter.data) return;
    Values factors;
    read(parameter, factors);
    each_element([&](int i) { values[i] *= factors[i]; });
  }

  __device__ void apply(const Array& scale, const Array& bias, Values& values) const {
    const auto each_unit = [&](auto change) {
#pragma unroll
      for (int i = 0; i < kElements; i += 4) change(i / 4, values + i);
    };
    if (!bias.data) return multiply(scale, values);
    if (scale.data) {
      each_unit([&](int unit, Real* v) {
        const float4 a = unit_at(table(scale), unit), b = unit_at(table(bias), unit);
        v[0] = multiply_add(v[0], a.x, b.x), v[1] = multiply_add(v[1], a.y, b.y);
        v[2] = multiply_add(v[2], a.z, b.z), v[3] = multiply_add(v[3], a.w, b.w);
      });
    } else {
      each_unit([&](int unit, Real* v) {
        const float4 b = unit_at(table(bias), unit);
        v[0] += b.x, v[1] += b.y, v[2] += b.z, v[3] += b.w;
      });
    }
  }

 private:
  __device__ bool is_ragged() const {
    return (K.ragged || K.checks_alignment) && !plan_.vector_columns;
  }

  __device__ SharedAddress table(const Array& parameter) const {
    return computed_here(first_) + parameter.slot * plan_.table_bytes;
  }

  const Plan& plan_;
  const Place& place_;
  const Fragment<K>& fragment_;
  int64_t start_;
  SharedAddress first_;
};

// The sums for parameter gradients: each thread's over its rows, and at the end the block's.
template <Variant K>
class ColumnSums {
 public:
  __device__ ColumnSums(const Plan& plan, const Place& place) : plan_(plan), place_(place) {}

  __device__ void set(const Array& gradient, const Values& sums) const {
    if (gradient.data) write_units(place_.own + skip(gradient), sums);
  }

  // Adds term(i) to each element's sum.
  template <class Term>
  __device__ void add(const Array& gradient, Term term) const {
    if (!gradient.data) return;
    Values sums;
    read_units<Real>(place_.own + skip(gradient), sums);
    each_element([&](int i) { sums[i] += term(i); });
    set(gradient, sums);
  }

  // Where a warp works on several rows at a time, adds up their sums.
  __device__ void fold(const Array& gradient) const {
    if (!gradient.data || !has_folds()) return;
    Values sums;
    read_units<Real>(place_.own + skip(gradient), sums);
#pragma unroll 1
    for (int distance = plan_.threads_per_row; distance < 32; distance *= 2) {
      each_element([&](int i) { sums[i] += __shfl_xor_sync(kWholeWarp, sums[i], distance); });
    }
    set(gradient, sums);
  }

  // Call it after fold() and a block barrier. It adds up the block's sums, and writes them as one
  // row of the (samples, chunks, row sets, width) partials.
  __device__ void write(const Array& gradient) const {
    if (!gradient.data) return;
    const int width = plan_.shape.width;
    const int64_t start =
        ((int64_t{place_.sample} * plan_.chunks + place_.chunk) * plan_.row_sets + place_.row_set) *
        width;
#pragma unroll 1
    for (int unit = place_.row_in_block; unit < kFloatUnits; unit += plan_.rows_per_block) {
      Real sums[kInUnit] = {};
#pragma unroll 4
      for (int thread = place_.thread; thread < blockDim.x;
           thread += has_folds() ? 32 : plan_.threads_per_row) {
        const float4 own = unit_at(place_.unit_of(plan_, thread) + skip(gradient), unit);
#pragma unroll
        for (int i = 0; i < kInUnit; ++i) sums[i] += reinterpret_cast<const Real*>(&own)[i];
      }
      const Fragment<K> fragment(plan_, place_.part, place_.thread, place_.phase);
      if (K.pairs_halves && !fragment.has(kInUnit * unit)) continue;
      const int column = fragment.column(kInUnit * unit);
      with_type(gradient.dtype, [&]<class T>(T) {
        T* to = static_cast<T*>(gradient.data) + start + column;
        if (!K.ragged || plan_.vector_columns) {
          if (column < width) store</*kStreaming=*/false>(to, sums);
        } else {
#pragma unroll
          for (int i = 0; i < kInUnit; ++i) {
            if (0 <= column + i && column + i < width) to[i] = static_cast<T>(sums[i]);
          }
        }
      });
    }
  }

 private:
  static constexpr int kInUnit = kUnitBytes / sizeof(Real);

  __device__ bool has_folds() const { return plan_.segments == 1 && plan_.lanes < 32; }

  __device__ static int skip(const Array& gradient) {
    return gradient.slot * kFloatUnits * kUnitStride;
  }

  const Plan& plan_;
  const Place& place_;
};

}  // namespace jax_norm::row
