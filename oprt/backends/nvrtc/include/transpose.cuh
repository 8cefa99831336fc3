// Applying a formula where some inputs lie in another order than the output. A block copies its tile
// of each to shared memory as it lies, and then walks the tile in the output's order.
#pragma once
#include "pointwise.cuh"

namespace oprt {

constexpr int CHUNK = 16;  // The bytes of one copy to shared memory.

// A block's box of the space. At the space's edge, its extents reach past it.
template <class Index, int Rank> struct Tile {
  Strides<Rank> extents;
  Point<Index, Rank> corner;

  INLINE Tile(const Space<Index, Rank>& grid, Strides<Rank> extents) : extents(extents), corner(grid[blockIdx.x]) {
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis) corner.along[axis] *= Index(extents.along[axis]);
  }
};

template <class Sum, class Index, int Rank>
INLINE Sum dot(const Point<Index, Rank>& point, const Strides<Rank>& strides) {
  Sum sum = 0;
#pragma unroll
  for (int axis = 0; axis < Rank; ++axis) sum += Sum(point.along[axis]) * Sum(strides.along[axis]);
  return sum;
}

// Shared memory whose chunks are permuted within each 128 bytes, to spread a column over the banks.
struct Swizzled {
  void* base;
  int64 shift, mask;

  INLINE char* at(uint32 byte) const {
    return static_cast<char*>(base) + (byte ^ (byte >> uint32(shift) & uint32(mask)));
  }
};

// Where an input's tile lies. Offsets wrap, and `origin` is that of the space's first point.
template <int Rank> struct Staged {
  Swizzled memory;
  Strides<Rank> pitches;
  uint32 origin;
};

// An input, in bytes from its first element. `lowest` is from a tile's corner to its lowest address.
template <class T, int Rank> struct Stored {
  const T* base;
  Strides<Rank> strides;
  int64 lowest, begin, end;
};

// Starts to copy the aligned chunks that cover each row of the tile. The pitches equal the strides
// modulo a chunk, so that a row of any alignment has the same one in shared memory.
template <int Threads, class T, class Index, int Rank, int ChunkRank>
INLINE Staged<Rank> stage(const Tile<Index, Rank>& tile, Stored<T, Rank> input, Swizzled memory,
                          Strides<Rank> pitches, const Space<int32, ChunkRank>& chunks,
                          Strides<ChunkRank> chunk_strides, Strides<ChunkRank> chunk_pitches) {
  const int64 base = int64(input.base), begin = base + input.begin, end = base + input.end;
  const int64 first = base + dot<int64>(tile.corner, input.strides) + input.lowest;
  const uint32 skew = first & (CHUNK - 1);
#pragma unroll 1
  for (int32 index = threadIdx.x; index < chunks.count(); index += Threads) {
    const Point<int32, ChunkRank> chunk = chunks[index];
    const int64 from = (first + dot<int64>(chunk, chunk_strides)) & -CHUNK;
    char* to = memory.at((skew + dot<uint32>(chunk, chunk_pitches)) & -CHUNK);
    if (from >= begin && from + CHUNK <= end) {
      const uint32 address = __cvta_generic_to_shared(to);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
    } else {
#pragma unroll 1
      for (int64 at = max(from, begin); at < min(from + CHUNK, end); at += sizeof(T))
        *reinterpret_cast<T*>(to + (at - from)) = *reinterpret_cast<const T*>(at);
    }
  }
  return {memory, pitches, skew - uint32(input.lowest) - dot<uint32>(tile.corner, pitches)};
}

// A pack's lanes may differ along the innermost `Spans` axes.
template <class T, int Rank, int Width, int Spans> struct StagedInput {
  Staged<Rank> tile;
  Computed<T> values[Width];

  template <class Space> INLINE void read(int, const Space& space, typename Space::Index at) {
    auto point = space[at];
    const auto pitch = [&](int axis) { return uint32(tile.pitches.along[axis]); };
    uint32 byte = tile.origin + dot<uint32>(point, tile.pitches);
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) {
      values[lane] = widen(*reinterpret_cast<const T*>(tile.memory.at(byte)));
      byte += pitch(Rank - 1);
      bool carries = true;
#pragma unroll
      for (int axis = Rank - 1; axis > Rank - Spans; --axis) {
        const typename Space::Index size = space.inner[axis - 1].size;
        carries = carries && ++point.along[axis] == size;
        if (carries) point.along[axis] = 0, byte += pitch(axis - 1) - uint32(size) * pitch(axis);
      }
    }
  }
  INLINE Computed<T> lane(int, int lane) const { return values[lane % Width]; }
  template <class Space> INLINE void write(const Space&, typename Space::Index) {}
  INLINE StagedInput<T, Rank, 1, 1> singly() const { return {tile}; }
};

// The tile has all of each axis inside the `Cut` one, so from there on its points are consecutive
// in the space, and make a row. The last axes of `packs` and `spares` run along a row. A pack starts
// at a multiple of its width, as in `map`, and the spare points at a row's ends are taken singly.
// Tiles meet where a row reaches a multiple of `skew`, so that no two write to one sector.
template <int Threads, int Width, int Cut, class Index, int Rank, class Formula, class... Operands>
INLINE void map_tile(const Space<Index, Rank>& space, Formula formula, const Tile<Index, Rank>& tile,
                     Strides<Rank> sizes, Strides<Rank> strides, const Space<int32, Cut + 1>& packs,
                     const Space<int32, Cut + 1>& spares, int32 skew, Operands... operands) {
  const auto extent = [&](int axis) {
    return int32(min(Index(tile.extents.along[axis]), Index(sizes.along[axis]) - tile.corner.along[axis]));
  };
  const Index corner = dot<Index>(tile.corner, strides);
  const int32 own = extent(Cut) * int32(strides.along[Cut]);
  const Index left = (Index(sizes.along[Cut]) - tile.corner.along[Cut]) * Index(strides.along[Cut]);
  const bool follows = skew > 1 && tile.corner.along[Cut] > 0;  // A tile that takes its rows' heads.
  // Calls visit(a row's first point, how many come before its first pack, its length, the place in it).
  const auto for_each = [&](const Space<int32, Cut + 1>& slots, auto visit) INLINE_LAMBDA {
#pragma unroll 1
    for (int32 index = threadIdx.x; index < slots.count(); index += Threads) {
      const Point<int32, Cut + 1> slot = slots[index];
      Index row = corner;
      bool exists = true;
#pragma unroll
      for (int axis = 0; axis < Cut; ++axis) {
        exists &= slot.along[axis] < extent(axis);
        row += slot.along[axis] * Index(strides.along[axis]);
      }
      const int32 length = min(own + (-(row + own) & (skew - 1)), left);
      const int32 head = -row & (max(skew, Width) - 1);
      if (exists) visit(row, min(head, length), length, slot.along[Cut]);
    }
  };

  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  for_each(packs, [&](Index row, int32 head, int32 length, int32 pack) INLINE_LAMBDA {
    const int32 at = head + pack * Width;
    const Index first = (row + at) & -Width;  // The mask only tells the compiler the alignment.
    if (at + Width > length) return;
    const Batch<Space<Index, Rank>, Width, 1, true> batch{space, first};
    batch.read(operands...);
    batch.apply(formula, operands...);
  });
  if (follows && left >= own + skew) return;
  for_each(spares, [&](Index row, int32 head, int32 length, int32 spare) INLINE_LAMBDA {
    if (follows) spare += head;
    const int32 at = spare < head ? spare : spare + ((length - head) & -Width);
    if (at < length) map_point(space, row + at, formula, operands.singly()...);
  });
}

}  // namespace oprt
