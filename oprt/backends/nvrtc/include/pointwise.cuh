// Applying a formula to every point of a space. No thread loops: the grid covers the space.
#pragma once
#include "indexing.cuh"
#include "maths.cuh"

namespace oprt {

// The addresses of one pack of an array with any strides. Kernels find out as they run whether it
// is a single access, so that a new size or alignment needs no new kernel.
template <class T, int Rank, int Width, class Space> struct Lanes {
  using Index = typename Space::Index;
  T* base;
  const Strides<Rank>& strides;
  const Space& space;
  Index index;

  INLINE T* first() const { return base + strides.offset(space, index); }
  INLINE Index step() const { return Index(strides.along[Rank - 1]); }
  INLINE bool in_one_row() const { return space.left_in_row(index) >= Width; }
  INLINE bool is_one_access() const { return in_one_row() && step() == 1 && is_aligned<Width>(first()); }

  template <class Visit> INLINE void for_each(Visit visit) const {
    if (in_one_row()) {
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) visit(lane, first()[lane * step()]);
    } else {
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) visit(lane, base[strides.offset(space, index + lane)]);
    }
  }
};

template <class T, int Rank, int Width, int Depth>
struct StridedInput : Input<T, Rank, Width, Depth> {
  template <class Space> INLINE void read(int depth, const Space& space, typename Space::Index at) {
    const Lanes<const T, Rank, Width, Space> lanes{this->base, this->strides, space, at};
    if (lanes.is_one_access()) {
      this->packs[depth] = load<Pack<T, Width>>(lanes.first());
    } else {
      T elements[Width];
      lanes.for_each([&](int lane, const T& element) { elements[lane] = element; });
      this->packs[depth].assemble(elements);
    }
  }
};

// The same along each row, as a channel's bias is, where a pack may run on into the next row.
template <class T, int Rank, int Width, int Depth> struct RepeatedInput : Input<T, Rank, 1, 1> {
  Computed<T> values[Depth][Width];

  template <class Space> INLINE void read(int depth, const Space& space, typename Space::Index at) {
    const auto element = [&](auto lane) { return widen(this->base[this->strides.offset(space, at + lane)]); };
    if (space.row_length() >= Width) {
      const Computed<T> first = element(0), last = element(Width - 1);
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) values[depth][lane] = lane < space.left_in_row(at) ? first : last;
    } else {
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) values[depth][lane] = element(lane);
    }
  }
  INLINE Computed<T> lane(int depth, int lane) const { return values[depth][lane % Width]; }
};

template <class T, int Rank, int Width> struct StridedOutput : Output<T, Rank, Width> {
  template <class Space> INLINE void write(const Space& space, typename Space::Index at) {
    const Lanes<T, Rank, Width, Space> lanes{this->base, this->strides, space, at};
    if (lanes.is_one_access())
      Output<T, Rank, Width>::write(space, at);
    else
      lanes.for_each([&](int lane, T& element) { element = narrow<T>(this->values[lane]); });
  }
};

// Each thread takes `Depth` packs, a block apart. The first block also takes what is left over.
template <int Threads, int Width, int Depth, class Space, class Formula, class... Operands>
INLINE void map(const Space& space, Formula formula, Operands... operands) {
  using Index = typename Space::Index;
  const Index first = (Index(blockIdx.x) * (Threads * Depth) + Index(threadIdx.x)) * Width;
  const Index packed = space.count() & -Width;
  map_batch<Width, Depth, Space>({space, first, Threads * Width, packed}, formula, operands...);
  if (blockIdx.x == 0)
    map_point(space, packed + Index(threadIdx.x), formula, operands.singly()...);
}

}  // namespace oprt
