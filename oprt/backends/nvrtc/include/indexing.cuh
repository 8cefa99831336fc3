// Operands that index arithmetic gives: positions, and arrays that are reached through them. Their
// packs lie within one row.
#pragma once
#include "operands.cuh"

namespace oprt {

// An iota. Each pack's first position is known to be a multiple of `Multiple`, which lets the
// compiler share work between lanes.
template <class T, int Rank, int Width, int Depth, int Multiple> struct Positions {
  int64 base;
  Strides<Rank> strides;
  int64 step;  // From lane to lane.
  T firsts[Depth];

  template <class Space> INLINE void read(int depth, const Space& space, typename Space::Index at) {
    firsts[depth] = T(base) + T(strides.offset(space, at));
  }
  INLINE T lane(int depth, int lane) const {
    // The step is then 1. The compiler does not always see that a sum would leave the upper bits.
    if constexpr (Multiple > 1) return (firsts[depth] & -Multiple) | lane % Width;
    else return firsts[depth] + lane % Width * T(step);
  }
  template <class Space> INLINE void write(const Space&, typename Space::Index) {}
  INLINE Positions<T, Rank, 1, 1, 1> singly() const { return {base, strides, step}; }
};

// An element's offset, and whether it is out of range.
template <class Index> struct Spot {
  Index offset;
  bool outside = false;
  uint32 sides = 0;  // Two bits for each axis: whether it lies before it, or past it.

  template <class T> INLINE Spot within(T position, int64 size) const {
    const bool misses = sizeof(T) == 4 ? uint32(position) >= uint32(size) : uint64(position) >= uint64(size);
    return {offset, bool(outside | misses), sides << 2 | uint32(misses) << (position < 0)};
  }
  template <class T> INLINE Spot moved(T index, int64 size, int64 stride) const {
    const decltype(index + offset) position = index;
    return Spot{Index(offset + uint64(position) * stride), outside, sides}.within(position, size);
  }
  // A negative index counts from the end.
  template <class T> INLINE Spot indexed(T index, int64 size, int64 stride) const {
    using Wide = decltype(index + offset);
    return moved(index < 0 ? Wide(index) + Wide(size) : Wide(index), size, stride);
  }
};

template <class T, class Index>
INLINE Computed<T> fetch(const T* array, Spot<Index> spot, Computed<T> missing) {
  return spot.outside ? missing : widen(array[spot.offset]);
}

// What is known of the elements that a pack reaches.
enum class Lanes {
  apart,
  adjacent,  // So the first and the last tell where all lie.
  aligned,   // They are also one access, and either all in range or none.
};

// `locate(base, at, lane)` gives the Spot that is `lane` places along the row from a point.
// Each of the `Width` elements serves `Repeats` lanes.
template <class T, int Width, Lanes Known, class Locate, int Repeats = 1> struct Located {
  T* array;
  Locate locate;
  int64 base;

  // Calls whole(address) and gives true if the pack is in one piece, or else each(lane, its Spot).
  template <class Index, class Whole, class Each>
  INLINE bool visit(Index at, Whole whole, Each each) const {
    if constexpr (Known != Lanes::apart && Width > 1) {
      const auto first = locate(base, at, 0);
      const auto last = Known == Lanes::aligned ? first : locate(base, at, (Width - 1) * Repeats);
      if (!(first.outside | last.outside)) return whole(array + first.offset), true;
      if (Known == Lanes::aligned || first.sides & last.sides) {
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) each(lane, decltype(first){0, true});
        return false;
      }
    }
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) each(lane, locate(base, at, lane * Repeats));
    return false;
  }
};

template <class T, int Width, int Depth, Lanes Known, class Locate, int Repeats = 1>
struct Gathered : Located<const T, Width, Known, Locate, Repeats> {
  Computed<T> missing;
  Pack<T, Width> packs[Depth];

  template <class Space> INLINE void read(int depth, const Space&, typename Space::Index at) {
    T elements[Width];
    const auto whole = [&](const T* start) INLINE_LAMBDA {
      if constexpr (Known == Lanes::aligned) packs[depth] = load<Pack<T, Width>>(start);
      else packs[depth] = load_anywhere<T, Width>(start);
    };
    const auto each = [&](int lane, auto spot) INLINE_LAMBDA {
      elements[lane] = missing == 0 ? T{} : narrow<T>(missing);  // The compiler cannot see into `narrow`.
      if (!spot.outside) elements[lane] = this->array[spot.offset];
    };
    if (!this->visit(at, whole, each)) packs[depth].assemble(elements);
  }
  INLINE Computed<T> lane(int depth, int lane) const { return packs[depth][lane / Repeats % Width]; }
  template <class Space> INLINE void write(const Space&, typename Space::Index) {}
  INLINE Gathered<T, 1, 1, Lanes::apart, Locate> singly() const {
    return {{this->array, this->locate, this->base}, missing};
  }
};

template <class T, int Width, Lanes Known, class Locate>
struct Scattered : Located<T, Width, Known, Locate> {
  Computed<T> values[Width];

  template <class Space> INLINE void read(int, const Space&, typename Space::Index) {}
  INLINE Computed<T>& lane(int, int lane) { return values[lane % Width]; }
  template <class Space> INLINE void write(const Space&, typename Space::Index at) {
    const auto whole = [&](T* start) INLINE_LAMBDA {
      if constexpr (Known == Lanes::aligned) store_pack(start, values);
      else store_anywhere(start, values);
    };
    const auto each = [&](int lane, auto spot) INLINE_LAMBDA {
      if (!spot.outside) this->array[spot.offset] = narrow<T>(values[lane]);
    };
    this->visit(at, whole, each);
  }
  INLINE Scattered<T, 1, Lanes::apart, Locate> singly() const {
    return {{this->array, this->locate, this->base}};
  }
};

}  // namespace oprt
