// Moves an array whose adjacent elements belong to adjacent rows, and not to one row, as they do
// after a transpose of the last axis. Such an array is *turned*.
//
// A block then works on a *tile* of adjacent rows at a time, and each thread takes one row in each
// *layer* of that. In global memory, a thread moves one *patch* for each layer: a few columns of a
// *band* of kBlock rows. Patches become rows, or rows patches, on their way through shared memory.
#pragma once

#include "device/region/moves.cuh"
#include "device/row/row.cuh"

namespace jax_norm::region {

struct TileShape {
  int threads_per_row, rows_per_layer, layers;
  int buffer_bytes;  // From one layer's inputs to the next one's, in a thread's buffer.
};

// All threads of a block must make the same calls.
template <row::Variant K, TileShape kShape>
class RowTile {
 public:
  // `first` is the thread's row in the first layer.
  __device__ RowTile(const row::Plan& plan, const row::Place& place, const row::Row<K>& first,
                     int all_rows)
      : plan_(plan),
        place_(place),
        first_(first),
        all_rows_(all_rows),
        end_(place.first_in_set + plan.sample_rows) {}

  // Calls visit(row, layer) for each of the thread's rows.
  template <class Visit>
  __device__ __forceinline__ void each_layer(Visit visit) const {
#pragma unroll 1
    for (int layer = 0; layer < kShape.layers; ++layer) {
      const int rows = layer * kShape.rows_per_layer, index = first_.index + rows;
      visit({first_.fragment, index, first_.offset + rows * plan_.shape.width, index < end_,
             first_.buffer + layer * kShape.buffer_bytes},
            layer);
    }
  }

  // Inputs. `slot` is their place in the buffer, as for any other input.

  template <class T, class Map>
  __device__ void fetch(const Buffer* parts, int slot, bool is_aligned) const {
#pragma unroll
    for (int layer = 0; layer < kShape.layers; ++layer) {
      const SharedAddress to = first_.buffer + layer * kShape.buffer_bytes + slot;
#pragma unroll
      for (int unit = 0; unit < kUnits<T>; ++unit) {
        const T* from = unit_in_memory<T, Map>(parts, layer, unit);
        if (is_aligned) {
          copy_async<row::kUnitBytes>(to + unit * row::kUnitStride, from,
                                      has_patch(layer) ? row::kUnitBytes : 0, later_use());
          continue;
        }
#pragma unroll 1
        for (int byte = 0; byte < row::kUnitBytes; ++byte) {
          reinterpret_cast<uint8_t*>(&row::unit_at(to, unit))[byte] =
              has_patch(layer) ? reinterpret_cast<const uint8_t*>(from)[byte] : 0;
        }
      }
    }
  }

  // Turns the patches that have arrived into rows, in place. A block barrier must follow.
  template <class T>
  __device__ void turn_input(int slot) const {
    Patch<T> patches[kShape.layers];
#pragma unroll
    for (int layer = 0; layer < kShape.layers; ++layer) {
#pragma unroll
      for (int unit = 0; unit < kUnits<T>; ++unit) {
        patches[layer].units[unit] =
            row::unit_at(first_.buffer + layer * kShape.buffer_bytes + slot, unit);
      }
    }
    __syncthreads();
#pragma unroll
    for (int layer = 0; layer < kShape.layers; ++layer) {
      each_row_of_patch<T>(first_.buffer + slot, kShape.buffer_bytes, layer, [&](int i, auto& run) {
        Run<T> values;
#pragma unroll
        for (int column = 0; column < kColumns; ++column) {
          values.bits[column] = patches[layer].bits[column][i];
        }
        run = values;
      });
    }
  }

  template <class T>
  __device__ void read(int layer, int slot, row::Values& values) const {
    row::read_units<T>(own_row(first_.buffer + slot, kShape.buffer_bytes, layer), values);
  }

  // Results. `slot` is the distance from their place in shared memory to the thread's buffers.

  template <class T>
  __device__ void stage(int layer, int slot, const row::Values& values) const {
    row::write_units<T>(own_row(staged(slot), kUnits<T> * row::kUnitStride, layer), values);
  }

  // Writes the staged rows as patches. Block barriers must come before and after.
  template <class T, class Map>
  __device__ void write(const Buffer* parts, int slot) const {
#pragma unroll
    for (int layer = 0; layer < kShape.layers; ++layer) {
      Patch<T> patch;
      each_row_of_patch<T>(staged(slot), kUnits<T> * row::kUnitStride, layer,
                           [&](int i, const Run<T> run) {
#pragma unroll
                             for (int column = 0; column < kColumns; ++column) {
                               patch.bits[column][i] = run.bits[column];
                             }
                           });
      if (!has_patch(layer)) continue;
#pragma unroll
      for (int unit = 0; unit < kUnits<T>; ++unit) {
        __stwb(reinterpret_cast<float4*>(unit_in_memory<T, Map>(parts, layer, unit)),
               patch.units[unit]);
      }
    }
  }

 private:
  static constexpr int kThreads = kShape.threads_per_row * kShape.rows_per_layer;
  static constexpr int kBands = kShape.rows_per_layer * kShape.layers / kBlock;
  static constexpr int kColumns = row::kElements / kBlock;  // Of a patch.
  template <class T>
  static constexpr int kUnits = row::kElements * sizeof(T) / row::kUnitBytes;

  template <class T>
  union Patch {
    float4 units[kUnits<T>];
    BitsOf<sizeof(T)> bits[kColumns][kBlock];
  };

  // A patch's elements in one row.
  template <class T>
  struct alignas(kColumns * sizeof(T)) Run {
    BitsOf<sizeof(T)> bits[kColumns];
  };

  // Neighbouring threads have the same columns of neighbouring bands, which are adjacent in memory.
  __device__ static int band() { return threadIdx.x % kBands; }

  __device__ static unsigned first_column(int layer) {
    return (layer * kThreads + threadIdx.x) / kBands * kColumns;
  }

  __device__ int first_row() const { return first_.index - place_.row_in_block + band() * kBlock; }

  __device__ bool has_patch(int layer) const {
    return first_column(layer) < plan_.shape.width && first_row() < end_;
  }

  // A turned array's Map is that of its transpose, which has one run of rows for each column.
  template <class T, class Map>
  __device__ T* unit_in_memory(const Buffer* parts, int layer, int unit) const {
    const int element = unit * row::kUnitBytes / sizeof(T);
    const int64_t column = first_column(layer) + element / kBlock;
    return pointer_to<T, Map>(parts,
                              (column * (all_rows_ / kBlock) + first_row() / kBlock) * kBlock) +
           element % kBlock;
  }

  // The thread whose units hold a thread's elements. Each band shifts those among neighbours, so
  // that the bands of a warp's patches lie in different banks.
  __device__ static unsigned holder(unsigned thread, int band) {
    return thread ^ band * (8 / kBands);
  }

  __device__ SharedAddress staged(int slot) const {
    return place_.own + plan_.buffers_start - slot;
  }

  __device__ SharedAddress own_row(SharedAddress first, int layer_bytes, int layer) const {
    const int band = (layer * kShape.rows_per_layer + place_.row_in_block) / kBlock;
    return first + layer * layer_bytes +
           (holder(threadIdx.x, band) - threadIdx.x) * row::kUnitBytes;
  }

  // Calls visit(i, run) with the place in shared memory of each of the patch's rows.
  template <class T, class Visit>
  __device__ void each_row_of_patch(SharedAddress first, int layer_bytes, int layer,
                                    Visit visit) const {
    constexpr unsigned V = K.vector_size;
    const unsigned column = first_column(layer), vector = column / V, top = band() * kBlock;
    const unsigned byte = (vector / kShape.threads_per_row * V + column % V) * sizeof(T);
    const SharedAddress offset = first - place_.own + top / kShape.rows_per_layer * layer_bytes +
                                 byte / row::kUnitBytes * row::kUnitStride + byte % row::kUnitBytes;
#pragma unroll
    for (int i = 0; i < kBlock; ++i) {
      const unsigned thread = (top % kShape.rows_per_layer + i) * kShape.threads_per_row +
                              vector % kShape.threads_per_row;
      const SharedAddress address = place_.unit_of(plan_, holder(thread, band())) + offset;
      visit(i, *static_cast<Run<T>*>(__cvta_shared_to_generic(address)));
    }
  }

  const row::Plan& plan_;
  const row::Place& place_;
  const row::Row<K>& first_;
  int all_rows_, end_;
};

}  // namespace jax_norm::region
