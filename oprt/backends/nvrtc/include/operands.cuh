// Walking an index space, and reading and writing the arrays that lie over it.
#pragma once
#include "elements.cuh"

namespace oprt {

INLINE int64 thread_in_grid() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Divides by an axis's size with a multiplication and a shift, which the host has worked out.
template <class Index> struct Divisor {
  int64 size, magic, shift;

  INLINE Index quotient(Index n) const {
    if constexpr (sizeof(Index) == 4) return (__umulhi(n, uint32(magic)) + uint32(n)) >> uint32(shift);
    else return (__umul64hi(n, magic) + uint64(n)) >> uint32(shift);
  }
};

template <class Index, int Rank> struct Point { Index along[Rank]; };

template <int Rank> struct Strides {
  int64 along[Rank];

  template <class Space, class Index> INLINE Index offset(const Space& space, Index index) const {
    const Point<Index, Rank> point = space[index];
    Index sum = 0;
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis) sum += point.along[axis] * Index(along[axis]);
    return sum;
  }
};

// For an array that lies in the space's own order (a step of 1), or that is one element (0).
template <> struct Strides<0> {
  int step;

  template <class Space, class Index> INLINE Index offset(const Space&, Index index) const {
    return index * step;
  }
};

// `count` points in row-major order. Index is int32 where every count and offset fits it.
template <class IndexType, int Rank> struct Space {
  using Index = IndexType;
  int64 points;
  Divisor<Index> inner[Rank > 1 ? Rank - 1 : 1];  // Every axis but the outermost.

  INLINE Index count() const { return Index(points); }
  INLINE Point<Index, Rank> operator[](Index index) const {
    Point<Index, Rank> point;
#pragma unroll
    for (int axis = Rank - 1; axis > 0; --axis) {
      const Index outer = inner[axis - 1].quotient(index);
      point.along[axis] = index - outer * Index(inner[axis - 1].size);
      index = outer;
    }
    point.along[0] = index;
    return point;
  }
  INLINE Index row_length() const { return Index(inner[Rank > 1 ? Rank - 2 : 0].size); }
  INLINE Index left_in_row(Index index) const { return row_length() - (*this)[index].along[Rank - 1]; }
};

template <int Width, class T> INLINE bool is_aligned(T* address) {
  return uint32(uint64(address)) % (sizeof(T) * Width) == 0;
}

// A pack at any address. Narrow elements come from the two aligned accesses that hold them, since
// loading them singly would take the L1 cache four times as long.
template <class T, int Width> INLINE Pack<T, Width> load_anywhere(const T* address) {
  Pack<T, Width> pack;
  if constexpr (sizeof(pack) <= 16) {
    if (is_aligned<Width>(address)) return load<Pack<T, Width>>(address);
  }
  if constexpr (sizeof(pack) == 16 && sizeof(T) < 4) {
    const uint32 shift = uint32(uint64(address)) % 16;
    const uint4* aligned = reinterpret_cast<const uint4*>(address - shift / sizeof(T));
    const uint4 low = aligned[0], high = aligned[1];
    uint32 words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int at = 0; at < 6; ++at) words[at] = shift & 8 ? words[at + 2] : words[at];
#pragma unroll
    for (int at = 0; at < 5; ++at) words[at] = shift & 4 ? words[at + 1] : words[at];
#pragma unroll
    for (int at = 0; at < 4; ++at) words[at] = __funnelshift_r(words[at], words[at + 1], 8 * shift);
    memcpy(&pack, words, 16);
  } else {
    T elements[Width];
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) elements[lane] = address[lane];
    pack.assemble(elements);
  }
  return pack;
}

template <class T, int Width> INLINE void store_pack(T* address, const Computed<T> (&values)[Width]) {
  Pack<T, Width> pack;
  pack.fill(values);
  store(address, pack);
}

template <class T, int Width> INLINE void store_anywhere(T* address, const Computed<T> (&values)[Width]) {
  if constexpr (sizeof(T) * Width <= 16) {
    if (is_aligned<Width>(address)) return store_pack(address, values);
  }
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) address[lane] = narrow<T>(values[lane]);
}

// One thread's share of an input: `Depth` packs of `Width` lanes. An input that is broadcast along
// the pack has a Width of 1, whatever the kernel's, and gives that element for every lane.
// Likewise its Depth is 1 if it is the same for all of a thread's packs.
template <class T, int Rank, int Width, int Depth> struct Input {
  const T* base;
  Strides<Rank> strides;
  Pack<T, Width> packs[Depth];

  template <class Space> INLINE void read(int depth, const Space& space, typename Space::Index at) {
    if (depth < Depth) packs[depth] = load<Pack<T, Width>>(base + strides.offset(space, at));
  }
  INLINE Computed<T> lane(int depth, int lane) const { return packs[depth % Depth][lane % Width]; }
  template <class Space> INLINE void write(const Space&, typename Space::Index) {}
  INLINE Input<T, Rank, 1, 1> singly() const { return {base, strides}; }
};

template <class T, int Rank, int Width> struct Output {
  T* base;
  Strides<Rank> strides;
  Computed<T> values[Width];

  template <class Space> INLINE void read(int, const Space&, typename Space::Index) {}
  INLINE Computed<T>& lane(int, int lane) { return values[lane % Width]; }
  template <class Space> INLINE void write(const Space& space, typename Space::Index at) {
    store_pack(base + strides.offset(space, at), values);
  }
  INLINE Output<T, Rank, 1> singly() const { return {base, strides}; }
};

// The `Depth` packs that a thread handles at once: those at first, first + step, ... before `end`.
// All loads are issued before the first use, so that their latencies overlap.
// Where all are known to exist (`Full`), the code has no branch, and later formulas can reuse what
// earlier ones have worked out. `InRows` leaves out the packs that cross the end of a row.
template <class Space, int Width, int Depth, bool Full = false, bool InRows = false> struct Batch {
  using Index = typename Space::Index;
  const Space& space;
  Index first, step, end;

  INLINE bool has(Index index) const {
    if constexpr (InRows) return index < end && space.left_in_row(index) >= Width;
    else return Full || index < end;
  }

  template <class... Operands> INLINE void read(Operands&... operands) const {
#pragma unroll
    for (int depth = 0; depth < Depth; ++depth) {
      const Index index = first + depth * step;
      if (has(index)) (operands.read(depth, space, index), ...);
      else if (!InRows) return;  // So that a later pack can reuse an index that an earlier one read.
    }
  }

  // Calls formula(its place in the batch, an element of each operand), and writes the outputs.
  template <class Formula, class... Operands>
  INLINE void apply_to(int depth, Formula formula, Operands&... operands) const {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) formula(depth * Width + lane, operands.lane(depth, lane)...);
    (operands.write(space, first + depth * step), ...);
  }
  template <class Formula, class... Operands>
  INLINE void apply(Formula formula, Operands&... operands) const {
#pragma unroll
    for (int depth = 0; depth < Depth; ++depth)
      if (has(first + depth * step)) apply_to(depth, formula, operands...);
  }
};

// Unlike `apply`, it stops at the first missing pack, so what the packs share is worked out once.
template <int Width, int Depth, class Space, class Formula, class... Operands>
INLINE void map_batch(Batch<Space, Width, Depth> batch, Formula formula, Operands... operands) {
  batch.read(operands...);
#pragma unroll
  for (int depth = 0; depth < Depth; ++depth) {
    if (!batch.has(batch.first + depth * batch.step)) return;
    batch.apply_to(depth, formula, operands...);
  }
}

template <class Space, class Formula, class... Operands>
INLINE void map_point(const Space& space, typename Space::Index index, Formula formula,
                      Operands... operands) {
  map_batch<1, 1, Space>({space, index, 0, space.count()}, formula, operands...);
}

}  // namespace oprt
