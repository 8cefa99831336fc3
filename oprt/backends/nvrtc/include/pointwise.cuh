// Applying a formula to every point of a space. No thread loops: the grid covers the space.
#pragma once
#include "indexing.cuh"
#include "maths.cuh"

namespace oprt {

// These two are for arrays whose rows have no gaps, but may start anywhere. Kernels find out as they
// run whether a pack is a single access, so that a new size or alignment needs no new kernel.
template <class T, int Rank, int Width, int Depth>
struct StridedInput : Input<T, Rank, Width, Depth> {
  template <class Space> INLINE void read(int depth, const Space& space, typename Space::Index at) {
    if (space.left_in_row(at) >= Width) {
      this->packs[depth] = load_anywhere<T, Width>(this->base + this->strides.offset(space, at));
      return;
    }
    T elements[Width];
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) elements[lane] = this->base[this->strides.offset(space, at + lane)];
    this->packs[depth].assemble(elements);
  }
};

template <class T, int Rank, int Width> struct StridedOutput : Output<T, Rank, Width> {
  template <class Space> INLINE void write(const Space& space, typename Space::Index at) {
    if (space.left_in_row(at) >= Width) {
      store_anywhere(this->base + this->strides.offset(space, at), this->values);
      return;
    }
#pragma unroll
    for (int lane = 0; lane < Width; ++lane)
      this->base[this->strides.offset(space, at + lane)] = narrow<T>(this->values[lane]);
  }
};

// Starts to bring a later block's `Points` of an input into the L2 cache, so that memory stays busy
// while threads compute. The first `blocks` do so, each `share` further on than the last.
template <int Points, class T> INLINE void prefetch(const T* input, uint32 blocks, uint32 ahead, uint32 share) {
#if __CUDA_ARCH__ >= 900
  if ((threadIdx.x | threadIdx.y) || blockIdx.x >= blocks) return;
  const uint64 address = uint64(input + (uint64(blockIdx.x) * share + ahead)) & -16;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(uint32(Points * sizeof(T))));
#endif
}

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

// Each thread takes the same pack of `Depth` successive rows, and so reads a vector once for all.
// `threads` has the axes (matrix, band of rows, pack), and a matrix has `size` points.
template <int Threads, int Width, int Depth, class Space, class Bands, class Formula, class... Operands>
INLINE void map_bands(const Space& space, const Bands& threads, int64 size, Formula formula,
                      Operands... operands) {
  using Index = typename Space::Index;
  const Index thread = Index(blockIdx.x) * Threads + Index(threadIdx.x), row = space.row_length();
  if (thread >= threads.count()) return;
  const Point<Index, 3> at = threads[thread];
  const Index start = at.along[0] * Index(size), first = start + at.along[1] * Depth * row + at.along[2] * Width;
  map_batch<Width, Depth, Space>({space, first, row, start + Index(size)}, formula, operands...);
}

// A space as one warp of a stencil sees it: 32 * Depth points of one row, which need no division.
// A block's warps take the same columns of successive rows, and so share them in the L1 cache.
template <class IndexType, int Rank, int Depth> struct Strip {
  using Index = IndexType;
  Point<Index, Rank> head;  // Of the row.
  Index row_start, row_end, first;
  bool exists;

  INLINE Strip(const Space<Index, Rank>& space, const Space<Index, 2>& grid) {
    const Point<Index, 2> block = grid[blockIdx.x];
    row_start = (block.along[0] * Index(blockDim.y) + Index(threadIdx.y)) * space.row_length();
    row_end = row_start + space.row_length();
    head = space[row_start];
    first = row_start + block.along[1] * (32 * Depth);
    exists = row_start < space.count();
  }
  INLINE Point<Index, Rank> operator[](Index index) const {
    Point<Index, Rank> point = head;
    point.along[Rank - 1] = index - row_start;
    return point;
  }
};

// Neighbouring threads take neighbouring points, so no alignment matters. A row's last strip moves
// back to fit, and writes only the points that are its own.
template <class Index, int Rank, int Depth, class Formula, class... Operands>
INLINE void map_strip(const Strip<Index, Rank, Depth>& strip, Formula formula, Operands... operands) {
  if (!strip.exists) return;
  const Index first = min(strip.first, strip.row_end - 32 * Depth) + Index(threadIdx.x);
  const Batch<Strip<Index, Rank, Depth>, 1, Depth, true> batch{strip, first, 32};
  batch.read(operands...);
#pragma unroll
  for (int depth = 0; depth < Depth; ++depth)
    if (first + 32 * depth >= strip.first) batch.apply_to(depth, formula, operands...);
}

// For operands that need each pack to lie in one row, where rows are no whole packs but have at least
// Width * Width points. A warp takes the few packs that cross a row's end apart, a point for each thread.
template <int Threads, int Width, int Depth, class Space, class Formula, class... Operands>
INLINE void map_ragged(const Space& space, Formula formula, Operands... operands) {
  using Index = typename Space::Index;
  const Index first = (Index(blockIdx.x) * (Threads * Depth) + Index(threadIdx.x)) * Width;
  const Batch<Space, Width, Depth, false, true> batch{space, first, Threads * Width, space.count()};
  batch.read(operands...);
  batch.apply(formula, operands...);

  const Index lane = threadIdx.x % 32, span = 32 * Width;
#pragma unroll 1
  for (int depth = 0; depth < Depth; ++depth) {
    const Index warp = first + depth * batch.step - lane * Width;
    const Index end = min(space.left_in_row(warp), span) + lane / Width * min(space.row_length(), span);
    if (end < span && end % Width)
      map_point(space, warp + (end & -Width) + lane % Width, formula, operands.singly()...);
  }
}

// For long rows that start aligned in the outputs, but are no whole packs. A block keeps to one row.
template <int Threads, int Width, int Depth, class Space, class Formula, class... Operands>
INLINE void map_padded(const Space& space, Formula formula, Operands... operands) {
  using Index = typename Space::Index;
  const Index length = space.row_length(), span = Threads * Width * Depth;
  const uint32 blocks = (length + span - 1) / span, part = blockIdx.x % blocks;
  const Index row = Index(blockIdx.x / blocks) * length, packed = row + (length & -Width);
  const Index first = row + Index(part) * span + Index(threadIdx.x) * Width;
  map_batch<Width, Depth, Space>({space, first, Threads * Width, packed}, formula, operands...);
  if (part == 0 && threadIdx.x < length % Width)
    map_point(space, packed + Index(threadIdx.x), formula, operands.singly()...);
}

}  // namespace oprt
