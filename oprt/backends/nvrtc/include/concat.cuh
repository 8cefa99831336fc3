// Copying many parts into their windows of one array. Each block works on one part.
#pragma once
#include "operands.cuh"

namespace oprt {

// A part moves in units of `unit_bytes`, which its sizes and strides count. Its innermost axis is
// contiguous on both sides. Fields are narrow, since a launch has only 4 KB of arguments.
template <int Rank> struct Part {
  struct Axis { int32 inner_size; uint32 inner_magic; int32 source_stride, target_stride; };
  int32 unit_bytes, units, window_start;
  Axis outer[Rank - 1];  // Innermost first, each with the divisor of the axis inside it.
};
template <> struct Part<1> { int32 unit_bytes, units, window_start; };

template <int Rank, int Capacity> struct Parts {
  const void* sources[Capacity];  // A null one stands for zeros.
  void* result;
  int64 workspace, is_dependent;
  uint32 first_blocks[Capacity + 1];  // Along the grid's x axis. The last is one past the end.
  Part<Rank> parts[Capacity];
};

struct Offsets { int32 source, target; };

template <int Rank> INLINE Offsets offsets_in(const Part<Rank>& part, int32 index) {
  Offsets offsets{0, part.window_start};
  int32 source_stride = 1, target_stride = 1;
  if constexpr (Rank > 1) {
#pragma unroll
    for (const auto& axis : part.outer) {
      const Divisor<int32> inner{axis.inner_size, axis.inner_magic, 32 - __clz(axis.inner_size - 1)};
      const int32 outer = inner.quotient(index), along = index - outer * axis.inner_size;
      offsets.source += along * source_stride, offsets.target += along * target_stride;
      index = outer, source_stride = axis.source_stride, target_stride = axis.target_stride;
    }
  }
  return {offsets.source + index * source_stride, offsets.target + index * target_stride};
}

// Neighbouring threads take neighbouring units, so that narrow ones coalesce too. Each has 64 bytes
// in flight, or else 16 units.
template <int Threads, int Bytes, int Rank>
INLINE void copy_block(const Part<Rank> part, const void* source, void* result, int32 block) {
  using Unit = typename Access<Bytes>::Type;
  constexpr int depth = Bytes > 4 ? 64 / Bytes : 16;
  const int32 first = block * (Threads * depth) + threadIdx.x, left = part.units - first;
  Unit units[depth] = {};
  int32 targets[depth];
#pragma unroll
  for (int at = 0; at < depth; ++at) {
    const Offsets offsets = offsets_in(part, first + at * Threads);
    targets[at] = offsets.target;
    if (source && at * Threads < left) units[at] = static_cast<const Unit*>(source)[offsets.source];
  }
#pragma unroll
  for (int at = 0; at < depth; ++at)
    if (at * Threads < left) static_cast<Unit*>(result)[targets[at]] = units[at];
}

// Each row of the grid takes an equal share of every part. Parts that lie side by side thus fill
// the result's sectors while those are in the L2 cache.
template <int Threads, int... UnitBytes, int Rank, int Capacity>
INLINE void concat(const Parts<Rank, Capacity>& all) {
  int at = 0;
#pragma unroll
  for (int step = 128; step; step /= 2)
    if (at + step < Capacity && all.first_blocks[at + step] <= blockIdx.x) at += step;
  const uint32 first = all.first_blocks[at], blocks = all.first_blocks[at + 1] - first;
  const int32 block = blockIdx.y * blocks + (blockIdx.x - first);
  const Part<Rank> part = all.parts[at];
  const void* source = all.sources[at];
  if (all.is_dependent) follow_previous_kernel();
  ((part.unit_bytes == UnitBytes ? copy_block<Threads, UnitBytes>(part, source, all.result, block) : void()), ...);
}

}  // namespace oprt
